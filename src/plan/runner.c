#include "base/memory.h"
#include "plan/plan.h"

#include <string.h>
#include <time.h>

enum { CACHED_PLANS = 64, SMALLEST_BLOCK_BYTES = 64 * 1024 };

/* Memory that all of a runner's plans share. */
typedef struct shared_block {
    void *data;
    int64_t bytes;
    bool mapped;
} shared_block;

typedef struct cached_plan {
    gw_bucket bucket;
    gw_plan *plan;
} cached_plan;

struct gw_runner {
    const gw_graph *graph;
    gw_stream stream;
    bool records; /* plans become CUDA graphs */
    shared_block arena, input, output;
    cached_plan cache[CACHED_PLANS]; /* most recently used first */
    int cached;
    int64_t plans_built;
    const gw_plan *started; /* until its batch is collected */
    int32_t started_rows;
};

gw_status gw_runner_create(const gw_graph *graph, gw_runner **out, gw_error *err)
{
    *out = NULL;
    gw_runner *runner = gw_alloc(1, sizeof *runner);
    if (!runner)
        return GW_OUT_OF_MEMORY(err);
    runner->graph = graph;
    runner->records = graph->device.kind == GW_CUDA && !gw_switched_off("GODWIT_GRAPHS");
    runner->input.mapped = runner->output.mapped = true;
    gw_status status = gw_stream_create(&graph->device, &runner->stream, err);
    if (status == GW_OK)
        *out = runner;
    else
        gw_free(runner);
    return status;
}

/* Graphs may still be uploading, hence the wait. */
static void keep_plans(gw_runner *runner, int count)
{
    if (runner->cached > count)
        (void)gw_stream_wait(&runner->stream, NULL);
    while (runner->cached > count)
        gw_plan_destroy(runner->cache[--runner->cached].plan);
}

static void release(const gw_runner *runner, shared_block *block)
{
    (block->mapped ? gw_mapped_free : gw_device_free)(&runner->graph->device, block->data);
    block->data = NULL;
    block->bytes = 0;
}

void gw_runner_destroy(gw_runner *runner)
{
    if (!runner)
        return;
    keep_plans(runner, 0);
    release(runner, &runner->arena);
    release(runner, &runner->input);
    release(runner, &runner->output);
    gw_stream_destroy(&runner->stream);
    gw_free(runner);
}

static gw_status allocate(const gw_runner *runner, shared_block *block, int64_t bytes, gw_error *err)
{
    GW_TRY(
        (block->mapped ? gw_mapped_alloc : gw_device_alloc)(&runner->graph->device, (size_t)bytes, &block->data, err));
    block->bytes = bytes;
    return GW_OK;
}

/* Two sizes an octave, so that a block is seldom replaced, and its size depends only on the largest batch. */
static int64_t size_class(int64_t bytes)
{
    int64_t size = SMALLEST_BLOCK_BYTES;
    while (2 * size < bytes)
        size *= 2;
    return gw_max(size, gw_round_up(bytes, size / 2));
}

static gw_status grow(gw_runner *runner, shared_block *block, int64_t bytes, gw_error *err)
{
    if (block->data && bytes <= block->bytes)
        return GW_OK;
    /* They hold its address. */
    keep_plans(runner, 0);
    release(runner, block);
    gw_status status = allocate(runner, block, size_class(bytes), err);
    return status == GW_NO_MEMORY ? allocate(runner, block, bytes, err) : status;
}

static gw_plan_memory memory_of(const gw_runner *runner)
{
    return (gw_plan_memory){runner->arena.data, runner->input.data, runner->output.data};
}

typedef struct capture {
    gw_plan *plan;
    const gw_stream *stream;
} capture;

static gw_status enqueue_captured(void *context, gw_error *err)
{
    const capture *what = context;
    return gw_plan_enqueue(what->plan, what->stream, err);
}

static gw_status enqueue_captured_turn(void *context, uint64_t condition, gw_error *err)
{
    const capture *what = context;
    gw_search_problem *search = &what->plan->launches[what->plan->launch_count - 1].call.problem.search;
    search->has_loop = true;
    search->loop = condition;
    return gw_plan_enqueue_turn(what->plan, what->stream, err);
}

static gw_status make_runnable(gw_runner *runner, gw_plan *plan, gw_error *err)
{
    GW_TRY(grow(runner, &runner->arena, plan->arena_bytes, err));
    GW_TRY(grow(runner, &runner->input, gw_plan_input_words(plan) * (int64_t)sizeof(int32_t), err));
    GW_TRY(grow(runner, &runner->output, plan->output_bytes, err));
    if (plan->bucket.search.beams)
        GW_TRY(gw_searcher_create(&runner->graph->device, plan->bucket.search, &plan->searcher, err));
    const gw_plan_memory memory = memory_of(runner);
    gw_plan_bind(plan, &memory);
    if (!runner->records)
        return GW_OK;
    return gw_stream_record_loop(&runner->stream, enqueue_captured, plan->searcher ? enqueue_captured_turn : NULL,
                                 &(capture){plan, &runner->stream}, &plan->recording, err);
}

/* Puts a new plan at the end of the cache. */
static gw_status add_plan(gw_runner *runner, gw_bucket bucket, gw_error *err)
{
    gw_plan *plan;
    GW_TRY(gw_graph_require_output(runner->graph, bucket.output, err));
    GW_TRY(gw_plan_create(runner->graph, bucket, &plan, err));
    keep_plans(runner, CACHED_PLANS - 1);
    gw_status status = make_runnable(runner, plan, err);
    if (status != GW_OK) {
        gw_plan_destroy(plan);
        return status;
    }
    runner->cache[runner->cached++] = (cached_plan){bucket, plan};
    runner->plans_built++;
    return GW_OK;
}

static gw_status find_plan(gw_runner *runner, gw_bucket bucket, const gw_plan **out, gw_error *err)
{
    int position = 0;
    while (position < runner->cached && !gw_same_bucket(runner->cache[position].bucket, bucket))
        position++;
    if (position == runner->cached) {
        GW_TRY(add_plan(runner, bucket, err));
        position = runner->cached - 1;
    }
    const cached_plan found = runner->cache[position];
    memmove(runner->cache + 1, runner->cache, (size_t)position * sizeof found);
    runner->cache[0] = found;
    *out = found.plan;
    return GW_OK;
}

static int32_t tokens_of(const gw_batch *batch)
{
    return batch && batch->sequences > 0 ? batch->offsets[batch->sequences] : 0;
}

static gw_status bucket_of(gw_output output, const gw_batch *batch, gw_bucket *out, gw_error *err)
{
    if (output == GW_NEXT_TOKEN_LOGITS)
        return gw_decoder_bucket_for(batch->sequences, tokens_of(batch), tokens_of(batch->decoder), out, err);
    return gw_bucket_for(output, batch->sequences, tokens_of(batch), out, err);
}

/* Finds the bucket's plan, and gives it the batch. */
static gw_status prepare(gw_runner *runner, gw_bucket bucket, const gw_batch *batch, const gw_plan **out, gw_error *err)
{
    GW_TRY(find_plan(runner, bucket, out, err));
    const gw_plan *plan = *out;
    int32_t *block = runner->input.data;
    gw_input_write(block, &plan->input, bucket, batch);
    if (bucket.output == GW_NEXT_TOKEN_LOGITS)
        gw_input_write(block + plan->input.words, &plan->decoder_input, gw_decoder_side(bucket), batch->decoder);
    return GW_OK;
}

static gw_status launch(gw_runner *runner, const gw_plan *plan, gw_error *err)
{
    gw_status status = plan->recording ? gw_stream_replay(&runner->stream, plan->recording, err)
                                       : gw_plan_enqueue(plan, &runner->stream, err);
    if (status != GW_OK)
        (void)gw_stream_wait(&runner->stream, NULL);
    return status;
}

/* It may still be reading the input block. */
static gw_status discard_abandoned_batch(gw_runner *runner, gw_error *err)
{
    return runner->started ? gw_runner_collect(runner, NULL, err) : GW_OK;
}

gw_status gw_runner_start(gw_runner *runner, gw_output output, const gw_batch *batch, gw_error *err)
{
    gw_bucket bucket;
    const gw_plan *plan;
    GW_TRY(discard_abandoned_batch(runner, err));
    GW_TRY(bucket_of(output, batch, &bucket, err));
    GW_TRY(prepare(runner, bucket, batch, &plan, err));
    GW_TRY(launch(runner, plan, err));
    runner->started = plan;
    runner->started_rows = plan->output_bytes ? batch->sequences : tokens_of(batch->decoder ? batch->decoder : batch);
    return GW_OK;
}

/* Asking the search waits for the stream, so as in a recorded loop no kernel overlaps one of an earlier turn. */
static gw_status drive_loop(gw_runner *runner, const gw_plan *plan, const gw_generation *generation, gw_error *err)
{
    for (;;) {
        bool open;
        GW_TRY(gw_searcher_is_open(plan->searcher, &runner->stream, &open, err));
        if (generation->search.watched)
            generation->watch(generation->context, plan->searcher);
        if (!open)
            return GW_OK;
        GW_TRY(gw_plan_enqueue_turn(plan, &runner->stream, err));
    }
}

static void watch_loop(const gw_runner *runner, const gw_plan *plan, const gw_generation *generation)
{
    const struct timespec pause = {.tv_nsec = 20000};
    while (!gw_stream_is_idle(&runner->stream)) {
        generation->watch(generation->context, plan->searcher);
        (void)nanosleep(&pause, NULL);
    }
    generation->watch(generation->context, plan->searcher);
}

gw_status gw_runner_generate(gw_runner *runner, const gw_generation *generation, gw_searcher **out, gw_error *err)
{
    const gw_search_settings *settings = generation->search.settings;
    const gw_search_shape shape = {.beams = settings->beams,
                                   .length = generation->length,
                                   .vocabulary = (int32_t)gw_graph_output_width(runner->graph, GW_NEXT_TOKEN_LOGITS),
                                   .sampling = settings->sampling};
    gw_bucket bucket;
    const gw_plan *plan;
    GW_TRY(discard_abandoned_batch(runner, err));
    GW_TRY(bucket_of(GW_NEXT_TOKEN_LOGITS, &generation->batch, &bucket, err));
    gw_bucket_add_search(&bucket, shape, generation->steps);
    GW_TRY(prepare(runner, bucket, &generation->batch, &plan, err));
    GW_TRY(gw_searcher_start(plan->searcher, &runner->stream, &generation->search, err));
    GW_TRY(launch(runner, plan, err));
    gw_status status = plan->recording ? GW_OK : drive_loop(runner, plan, generation, err);
    if (status != GW_OK) {
        (void)gw_stream_wait(&runner->stream, NULL);
        return status;
    }
    if (plan->recording && generation->search.watched)
        watch_loop(runner, plan, generation);
    *out = plan->searcher;
    return gw_searcher_finish(plan->searcher, &runner->stream, err);
}

static gw_status copy_padded_rows(const gw_runner *runner, const gw_step *step, float *out, const float *rows,
                                  gw_error *err)
{
    for (int64_t row = 0; row < runner->started_rows; row++)
        GW_TRY(gw_stream_copy(&runner->stream, out + row * step->width, rows + row * (step->width + step->padding),
                              (size_t)step->width * sizeof *out, err));
    return GW_OK;
}

gw_status gw_runner_collect(gw_runner *runner, float *out, gw_error *err)
{
    const gw_plan *plan = runner->started;
    if (!plan)
        return GW_FAIL(err, GW_INVALID, "no batch has been started");
    runner->started = NULL;
    if (!out)
        return gw_stream_wait(&runner->stream, err);

    const gw_plan_memory memory = memory_of(runner);
    const void *rows = gw_plan_result(plan, &memory);
    const size_t bytes =
        (size_t)(runner->started_rows * gw_graph_output_width(runner->graph, plan->bucket.output)) * sizeof *out;
    const gw_step *last = plan->launches[plan->launch_count - 1].step;
    if (last->padding)
        return copy_padded_rows(runner, last, out, rows, err);
    if (!plan->output_bytes)
        return gw_stream_copy(&runner->stream, out, rows, bytes, err);
    GW_TRY(gw_stream_wait(&runner->stream, err));
    memcpy(out, rows, bytes);
    return GW_OK;
}

int64_t gw_runner_plans_built(const gw_runner *runner)
{
    return runner->plans_built;
}

int64_t gw_runner_activation_bytes(const gw_runner *runner)
{
    return runner->arena.bytes + runner->input.bytes + runner->output.bytes;
}
