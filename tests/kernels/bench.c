/* Times the rows of a table, each after a sample of its output has been checked. */
#include "base/timing.h"
#include "compare.h"
#include "harness.h"
#include "ops/gemm.h"
#include "ops/tactics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLED_ROWS = 8, MIN_CALLS = 2, MAX_CALLS = 50, MAX_CPU_CALLS = 101 };

/* Several times any cache. The smallest weights stop short of it, so that a recording stays quick to build. */
enum { COLD_BYTES = 250 << 20, MAX_COPIES = 1024 };

/* How long a GPU's recording, and all the calls on a CPU, should last. */
static const double replay_microseconds = 1500, cpu_microseconds = 200e3;

typedef struct bench {
    gw_harness *harness;
    gw_trial trial;
    const gw_bench_request *request;
    const char *shape;
    double operations;
    gw_choice choice;

    unsigned char *copies; /* of a GEMM's weights, under --cold */
    int64_t copy_count, copy_bytes;

    const gw_kernel *kernel;
    gw_call call;
    int64_t calls;
} bench;

static double now_microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

/* Doubles the copies on the device, so that it takes few transfers. */
static void copy_weights(bench *b, const gw_gemm_problem *gemm)
{
    size_t bytes = gw_gemm_weight_bytes(gemm->w_layout, gemm->w.dtype, gemm->n, gemm->k);
    b->copy_bytes = gw_round_up((int64_t)bytes, 256);
    b->copy_count = gw_min(gw_ceil_div(COLD_BYTES, b->copy_bytes), MAX_COPIES);
    int64_t total = b->copy_count * b->copy_bytes;
    gw_error err;
    gw_must(gw_device_alloc(b->trial.stream->device, (size_t)total, (void **)&b->copies, &err), &err);
    gw_trial_copy(&b->trial, b->copies, gemm->w.data, bytes);
    for (int64_t done = b->copy_bytes; done < total; done *= 2)
        gw_trial_copy(&b->trial, b->copies + done, b->copies, (size_t)gw_min(done, total - done));
}

static gw_status launch(bench *b, int64_t turn, gw_error *err)
{
    if (b->copies)
        b->call.problem.gemm.w.data = b->copies + turn % b->copy_count * b->copy_bytes;
    if (b->trial.copies)
        b->trial.rotate(&b->trial, &b->call.problem, turn);
    return gw_kernel_launch(b->kernel, b->trial.stream, &b->call, err);
}

static gw_status launch_all(void *context, gw_error *err)
{
    bench *b = context;
    for (int64_t turn = 0; turn < b->calls; turn++)
        GW_TRY(launch(b, turn, err));
    return GW_OK;
}

static gw_status time_on_gpu(bench *b, double rough, double *microseconds, gw_error *err)
{
    b->calls = gw_max(gw_max(MIN_CALLS, gw_min(MAX_CALLS, (int64_t)(replay_microseconds / rough))), b->copy_count);
    b->calls = gw_round_up(b->calls, gw_max(b->trial.copies, 1));
    gw_recording *recording;
    GW_TRY(gw_stream_record(b->trial.stream, launch_all, b, &recording, err));
    enum { REPLAYS = 15 };
    float replay = 0;
    gw_status status = gw_stream_time_in_turn(b->trial.stream, &recording, 1, REPLAYS, &replay, err);
    gw_recording_destroy(recording);
    *microseconds = replay / (double)b->calls;
    return status;
}

static int compare_times(const void *a, const void *b)
{
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

static gw_status time_on_cpu(bench *b, double rough, double *microseconds, gw_error *err)
{
    double times[MAX_CPU_CALLS];
    int64_t calls = gw_min(MAX_CPU_CALLS, (int64_t)(cpu_microseconds / rough) | 1);
    for (int64_t turn = 0; turn < calls; turn++) {
        double start = now_microseconds();
        GW_TRY(launch(b, turn, err));
        times[turn] = now_microseconds() - start;
    }
    qsort(times, (size_t)calls, sizeof *times, compare_times);
    *microseconds = times[calls / 2];
    return GW_OK;
}

/* The first call may load the kernel, so a second one gives the rough time that sets the number of calls. */
static bool measure(bench *b, const gw_buffer *workspace, const char *label, double *microseconds, gw_error *err)
{
    const gw_stream *stream = b->trial.stream;
    gw_poison_outputs(&b->trial, workspace);
    if (!gw_run_call(b->harness, stream, b->kernel, &b->call, label, err) ||
        !gw_outputs_are_right(&b->trial, &b->call, workspace, err))
        return false;
    double start = now_microseconds();
    if (!gw_run_call(b->harness, stream, b->kernel, &b->call, label, err))
        return false;
    double rough = fmax(now_microseconds() - start, 1);

    gw_watch(b->harness, stream, label);
    gw_status status = (gw_trial_on_cpu(&b->trial) ? time_on_cpu : time_on_gpu)(b, rough, microseconds, err);
    gw_stop_watching();
    return status == GW_OK;
}

void gw_bench_print_header(void)
{
    puts("op\tshape\tdtype\tepilogue\tkernel\ttile_m\ttile_n\tcluster\tstages\tus\testimate_"
         "us\ttflops\tchosen\toverlap\tprefetch");
}

static void bench_tactic(bench *b, gw_candidate candidate, const gw_buffer *workspace)
{
    gw_tactic tactic = candidate.tactic;
    b->call = (gw_call){b->trial.forms[b->trial.form_count - 1], tactic, workspace ? workspace->matrix.data : NULL};
    char label[512];
    gw_describe_call(&b->trial, b->kernel, &b->call, label, sizeof label);

    gw_error finding;
    double microseconds;
    if (!measure(b, workspace, label, &microseconds, &finding)) {
        fprintf(stderr, "FAIL %s\n  %s\n", label, finding.reason);
        b->harness->failed++;
        gw_must(gw_stream_wait(b->trial.stream, &finding), &finding);
        return;
    }
    b->harness->passed++;
    bool chosen = b->kernel == b->choice.kernel && gw_same_tiling(tactic, b->choice.tactic) &&
                  tactic.overlap_ratio == b->choice.tactic.overlap_ratio &&
                  tactic.prefetch_ratio == b->choice.tactic.prefetch_ratio;
    printf("%s\t%s\t%s\t%s\t%s\t%d\t%d\t%d\t%d\t%.2f\t%.2f\t%.4g\t%s\t%g\t%g\n", b->trial.op->name, b->shape,
           gw_dtype_name(b->request->dtype), b->request->epilogue, b->kernel->name, tactic.tile_m, tactic.tile_n,
           tactic.cluster, tactic.stages, microseconds, candidate.microseconds, 1e-6 * b->operations / microseconds,
           chosen ? "*" : "-", tactic.overlap_ratio, tactic.prefetch_ratio);
}

/* Takes the first ratio of a list, and returns the rest, or NULL at its end. Without a list the ratio stays. */
static const char *take_ratio(const char *list, float *ratio)
{
    if (!list)
        return NULL;
    char *end;
    *ratio = strtof(list, &end);
    if (end == list || (*end && *end != ',') || !(*ratio <= 1))
        gw_give_up("\"%s\" is not a list of ratios of at most 1, such as -1,0,0.5", list);
    return *end ? end + 1 : NULL;
}

static void bench_ratios(bench *b, gw_candidate candidate, const gw_buffer *workspace)
{
    const char *overlaps = b->request->gemm.overlap_ratios;
    do {
        overlaps = take_ratio(overlaps, &candidate.tactic.overlap_ratio);
        const char *prefetches = b->request->gemm.prefetch_ratios;
        do {
            prefetches = take_ratio(prefetches, &candidate.tactic.prefetch_ratio);
            bench_tactic(b, candidate, workspace);
        } while (prefetches);
    } while (overlaps);
}

static void bench_row(bench *b, const gw_problem *problem)
{
    const gw_options *options = &b->harness->options;
    gw_prepare_expectations(&b->trial);
    if (options->cold && !b->copies)
        copy_weights(b, &problem->gemm);
    const gw_buffer *workspace = gw_workspace(&b->trial, b->kernel, problem);
    gw_candidate candidates[GW_MAX_TACTICS];
    int count = gw_list_tactics(&b->trial, b->kernel, problem, candidates);
    int best = gw_lowest_estimate(candidates, count);
    for (int i = 0; i < count; i++)
        if (options->all_tactics || i == best)
            bench_ratios(b, candidates[i], workspace);
}

/* A sweep of tactics leaves out the rows that have none, which are slow, unless one is named or chosen. */
static bool is_wanted(const bench *b, const gw_kernel *kernel)
{
    const gw_options *options = &b->harness->options;
    if (options->kernel)
        return gw_selected(options->kernel, kernel->name);
    return !options->all_tactics || kernel->tactics || kernel == b->choice.kernel;
}

static bool accepts_only_without_moments(const gw_trial *trial, const gw_kernel *kernel, const gw_problem *problem)
{
    if (trial->op != &gw_gemm_op)
        return false;
    gw_problem bare = *problem;
    bare.gemm.x_moments = bare.gemm.residual_moments = (gw_row_moments){0};
    bare.gemm.residual_gain = bare.gemm.y_moments = NULL;
    return !gw_kernel_declines(kernel, trial->stream->device, &bare);
}

/* Which rows have been timed at a shape, and whether the library's choice is known yet. */
typedef struct progress {
    bool timed[GW_MAX_TABLE_ROWS];
    bool chosen;
} progress;

/* Returns whether some row is waiting for the problem without its moments. */
static bool bench_trial(bench *b, progress *done)
{
    const gw_op *op = b->trial.op;
    const gw_device *device = b->trial.stream->device;
    const gw_problem *problem = &b->trial.forms[b->trial.form_count - 1];
    gw_error err;
    gw_must(op->validate(problem, &err), &err);
    b->trial.sample_step = b->trial.output->shape.rows / SAMPLED_ROWS | 1;
    if (!done->chosen)
        done->chosen = gw_op_choose(op, device, problem, &b->choice, NULL) == GW_OK;

    bool waiting = !done->chosen;
    for (int row = 0; op->kernels[row].name; row++) {
        b->kernel = &op->kernels[row];
        if (done->timed[row] || !is_wanted(b, b->kernel))
            continue;
        done->timed[row] = !gw_kernel_declines(b->kernel, device, problem);
        if (done->timed[row])
            bench_row(b, problem);
        else
            waiting |= accepts_only_without_moments(&b->trial, b->kernel, problem);
    }
    return waiting;
}

static void bench_shape(gw_harness *harness, const gw_suite *suite, const gw_stream *stream, const char *shape,
                        gw_bench_request request)
{
    progress done = {0};
    for (bool waiting = true; waiting; request.without_moments = true) {
        bench b = {.harness = harness, .request = &request, .shape = shape};
        gw_trial_begin(&b.trial, suite->op, stream, harness->pool, harness->options.seed);
        b.operations = suite->build_bench(&b.trial, &request);
        waiting = bench_trial(&b, &done) && !request.without_moments;
        gw_device_free(stream->device, b.copies);
        gw_trial_end(&b.trial);
    }
}

static void parse_shape(const gw_suite *suite, const char *shape, int64_t *sizes)
{
    const char *next = shape;
    for (int i = 0; i < suite->sizes; i++) {
        char *end;
        sizes[i] = strtoll(next, &end, 10);
        if (sizes[i] < 1 || sizes[i] > 1 << 20 || *end != (i + 1 < suite->sizes ? 'x' : '\0'))
            gw_give_up("\"%s\" is not a shape for %s, such as those of %s", shape, suite->op->name,
                       suite->default_shapes);
        next = end + 1;
    }
}

static void bench_shapes(gw_harness *harness, const gw_suite *suite, const gw_stream *stream, const char *shapes,
                         gw_bench_request request)
{
    for (const char *next = shapes; *next;) {
        char shape[256];
        size_t length = strcspn(next, ",");
        snprintf(shape, sizeof shape, "%.*s", (int)length, next);
        request.shape = shape;
        const char *group = suite->group ? suite->group(shape) : NULL;
        if (group) {
            bench_shapes(harness, suite, stream, group, request);
        } else {
            parse_shape(suite, shape, request.sizes);
            bench_shape(harness, suite, stream, shape, request);
        }
        next += length + (next[length] == ',');
    }
}

void gw_bench_suite(gw_harness *harness, const gw_suite *suite, const gw_stream *stream)
{
    const gw_options *options = &harness->options;
    gw_bench_request request = {.dtype = options->dtype, .epilogue = options->epilogue ? options->epilogue : "none"};
    request.gemm = options->gemm;
    bool on_cpu = stream->device->kind == GW_CPU;
    if (request.dtype == GW_DTYPE_AUTO)
        request.dtype = on_cpu ? GW_F32 : GW_F16;
    request.without_moments = on_cpu; /* where no model uses them */
    bench_shapes(harness, suite, stream, options->shapes ? options->shapes : suite->default_shapes, request);
}
