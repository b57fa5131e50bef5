#include "base/memory.h"
#include "plan/plan.h"

#include <string.h>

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
    const gw_plan *plan;
    const gw_stream *stream;
} capture;

static gw_status enqueue_captured(void *context, gw_error *err)
{
    const capture *what = context;
    return gw_plan_enqueue(what->plan, what->stream, err);
}

static gw_status make_runnable(gw_runner *runner, gw_plan *plan, gw_error *err)
{
    GW_TRY(grow(runner, &runner->arena, plan->arena_bytes, err));
    GW_TRY(grow(runner, &runner->input, plan->input.words * (int64_t)sizeof(int32_t), err));
    GW_TRY(grow(runner, &runner->output, plan->output_bytes, err));
    const gw_plan_memory memory = memory_of(runner);
    gw_plan_bind(plan, &memory);
    if (!runner->records)
        return GW_OK;
    return gw_stream_record(&runner->stream, enqueue_captured, &(capture){plan, &runner->stream}, &plan->recording,
                            err);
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

static bool same_bucket(gw_bucket a, gw_bucket b)
{
    return a.tokens == b.tokens && a.sequences == b.sequences && a.output == b.output;
}

static gw_status find_plan(gw_runner *runner, gw_bucket bucket, const gw_plan **out, gw_error *err)
{
    int position = 0;
    while (position < runner->cached && !same_bucket(runner->cache[position].bucket, bucket))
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

gw_status gw_runner_start(gw_runner *runner, gw_output output, const gw_batch *batch, gw_error *err)
{
    /* An abandoned batch may still be reading the input block. */
    if (runner->started)
        GW_TRY(gw_runner_collect(runner, NULL, err));

    const int32_t tokens = batch->sequences > 0 ? batch->offsets[batch->sequences] : 0;
    gw_bucket bucket;
    const gw_plan *plan;
    GW_TRY(gw_bucket_for(output, batch->sequences, tokens, &bucket, err));
    GW_TRY(find_plan(runner, bucket, &plan, err));
    gw_input_write(runner->input.data, &plan->input, bucket, batch);

    gw_status status = plan->recording ? gw_stream_replay(&runner->stream, plan->recording, err)
                                       : gw_plan_enqueue(plan, &runner->stream, err);
    if (status != GW_OK) {
        (void)gw_stream_wait(&runner->stream, NULL);
        return status;
    }
    runner->started = plan;
    runner->started_rows = plan->output_bytes ? batch->sequences : tokens;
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
