/* The tuner, on a table of CPU kernels whose speed and faults their tactics decide. */
#include "base/timing.h"
#include "cpu/kernels.h"
#include "ops/tuner.h"
#include "problems.h"

/* A tactic's stages. The faulty ones are the quickest, and the estimates rank all of them backwards. */
enum { SLOW = 1, QUICK, DROPS_A_SLAB, SKIPS_THE_LAST_ROW, SKIPS_MOMENTS, REFUSES };
enum { KINDS = REFUSES };

static const void *last_weights;
static int repeated_weights;

static gw_status run(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const int kind = call->tactic.stages;
    gw_call own = *call;
    gw_gemm_problem *gemm = &own.problem.gemm;
    const int32_t live = (int32_t)gemm->m - 1;
    repeated_weights += gemm->w.data == last_weights;
    last_weights = gemm->w.data;
    if (kind == REFUSES)
        return GW_FAIL(err, GW_UNSUPPORTED, "it cannot be launched");
    if (kind == DROPS_A_SLAB)
        gemm->k -= 32;
    if (kind == SKIPS_THE_LAST_ROW)
        gemm->live_rows = &live;
    if (kind == SKIPS_MOMENTS)
        gemm->y_moments = NULL;
    for (const double until = gw_seconds() + (kind == SLOW ? 0.02 : 0); gw_seconds() < until;)
        continue;
    return gw_gemm_cpu_plain(stream, &own, err);
}

static int tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    (void)device, (void)problem;
    for (int i = 0; i < KINDS; i++)
        out[i] = (gw_candidate){{.tile_n = 32, .stages = i + 1}, 1e4F + (float)i};
    return KINDS;
}

static const char *accepts(const gw_device *device, const gw_problem *problem)
{
    (void)device, (void)problem;
    return NULL;
}

typedef struct outcome {
    int warnings, reports, cancel;
    gw_error last_warning;
    gw_tactics results;
} outcome;

static void count_warning(void *user, const char *message)
{
    outcome *o = user;
    o->warnings++;
    gw_error_set(&o->last_warning, "%s", message);
}

static void check_report(void *user, const gw_tune_report *report)
{
    ((outcome *)user)->reports++;
    assert_contains(report->untuned_tactic, "1 stage");
    assert_contains(report->tactic, "2 stages");
    assert_true(report->untuned_microseconds > report->microseconds);
    assert_int_equal(report->candidates, 2);
}

static int cancels(void *user)
{
    return ((outcome *)user)->cancel;
}

static const gw_gemm_key every_option = {.m = 9,
                                         .n = 70,
                                         .k = 512,
                                         .x_dtype = GW_BF16,
                                         .w_dtype = GW_E4M3,
                                         .y_dtype = GW_BF16,
                                         .x_scaling = GW_SCALE_TENSOR,
                                         .w_scaling = GW_SCALE_ROW,
                                         .activation = GW_GELU,
                                         .bias = 1,
                                         .residual = 1,
                                         .x_moments = 1,
                                         .residual_moments = 1,
                                         .y_moments = 1,
                                         .unaligned = GW_X_UNALIGNED | GW_Y_UNALIGNED,
                                         .overlap_ratio = GW_RATIO_AUTO,
                                         .prefetch_ratio = GW_RATIO_AUTO};

static gw_status tune(outcome *o)
{
    static const gw_kernel rows[] = {{"mixed", accepts, run, tactics, gw_gemm_cpu_plain_workspace}, {0}};
    const gw_op op = {"gemm", gw_gemm_op.validate, gw_gemm_op.describe, rows};
    const gw_tune_desc desc = {.report = check_report, .cancel = cancels, .warning = count_warning, .user = o};
    gw_device device = described_cpu(GW_CPU_PLAIN);
    device.memory_bytes = 1 << 30;
    return gw_tune(&op, &(gw_stream){.device = &device}, &every_option, 1, SIZE_MAX, &desc, &o->results, NULL);
}

static void the_fastest_right_tactic_wins(void **state)
{
    (void)state;
    outcome o = {0};
    assert_int_equal(tune(&o), GW_OK);
    assert_int_equal(gw_tactics_find(&o.results, &every_option)->tactic.stages, QUICK);
    assert_int_equal(o.reports, 1);
    assert_int_equal(o.warnings, KINDS - QUICK);
    assert_contains(o.last_warning.reason, "mixed (tile 0 x 32, 6 stages) is left out for 9 x 70 x 512");
    assert_int_equal(repeated_weights, 0);
    gw_tactics_release(&o.results);
}

static void it_can_be_cancelled(void **state)
{
    (void)state;
    outcome o = {.cancel = 1};
    assert_int_equal(tune(&o), GW_CANCELLED);
    assert_int_equal(o.results.count, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_fastest_right_tactic_wins),
                                       cmocka_unit_test(it_can_be_cancelled)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
