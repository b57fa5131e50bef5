#include "plan/plan.h"

#include "base/memory.h"
#include "ops/gemm.h"

gw_status gw_graph_require_output(const gw_graph *graph, gw_output output, gw_error *err)
{
    static const char *const names[GW_OUTPUTS] = {
        [GW_HIDDEN_STATES] = "hidden states", [GW_EMBEDDINGS] = "embeddings", [GW_LOGITS] = "logits"};
    if (!graph->finished)
        return GW_FAIL(err, GW_INVALID, "the graph is not finished");
    if ((unsigned)output >= GW_OUTPUTS)
        return GW_FAIL(err, GW_INVALID, "output %d is unknown", (int)output);
    return graph->outputs[output] ? GW_OK : GW_FAIL(err, GW_INVALID, "the model computes no %s", names[output]);
}

enum { UNNEEDED = -1 };

/* Gives each step that the output needs its place among the launches, and returns their number. */
static int32_t number_launches(const gw_graph *graph, int32_t last_step, int32_t *launch_of)
{
    launch_of[last_step] = 1;
    for (int32_t number = last_step; number > 0; number--)
        if (launch_of[number])
            launch_of[graph->steps[number].x] = launch_of[graph->steps[number].addend] = 1;
    int32_t count = gw_graph_copies(graph) ? 1 : 0;
    for (int32_t number = 0; number <= last_step; number++)
        launch_of[number] = number > 0 && launch_of[number] ? count++ : UNNEEDED;
    return count;
}

/* Keeps a launch's results until `reader` has run. */
static const gw_launch *read_result(gw_plan *plan, int32_t writer, int32_t reader)
{
    if (writer == UNNEEDED)
        return NULL;
    gw_launch *launch = &plan->launches[writer];
    launch->y.last = launch->moments.last = reader;
    return launch;
}

static void link_launches(gw_plan *plan, int32_t last_step, const int32_t *launch_of)
{
    bool used[GW_INDICES] = {false};
    for (int32_t number = 1; number <= last_step; number++) {
        const int32_t position = launch_of[number];
        if (position == UNNEEDED)
            continue;
        const gw_step *step = &plan->graph->steps[number];
        gw_launch *launch = &plan->launches[position];
        launch->step = step;
        launch->x = read_result(plan, launch_of[step->x], position);
        launch->addend = read_result(plan, launch_of[step->addend], position);
        launch->y.last = launch->moments.last = launch->workspace.last = position;
        for (int i = 0; i < step->lookup_count; i++)
            used[step->lookups[i]->index] = true;
    }
    plan->input = gw_input_layout_for(plan->bucket, used);
}

static void size_results(gw_plan *plan, gw_launch *launch)
{
    const gw_step *step = launch->step;
    if (!step) {
        launch->y.bytes = plan->input.words * (int64_t)sizeof(int32_t);
        launch->y.last = plan->launch_count - 1;
        return;
    }
    int64_t rows = step->pooled ? plan->bucket.sequences : plan->bucket.tokens;
    int64_t bytes = rows * step->width * gw_dtype_size(step->dtype);
    if (step->pooled && launch == &plan->launches[plan->launch_count - 1])
        plan->output_bytes = bytes;
    else
        launch->y.bytes = bytes;
    if (step->leaves_moments)
        launch->moments.bytes =
            gw_gemm_moment_parts(&launch->call.problem.gemm, launch->call.tactic) * rows * 2 * (int64_t)sizeof(float);
}

/* In order, since a GEMM's problem depends on how the writers of its operands divide their moments. */
static gw_status choose_kernels(gw_plan *plan, gw_error *err)
{
    const gw_plan_memory nowhere = {gw_placeholder(), gw_placeholder(), gw_placeholder()};
    for (int32_t i = 0; i < plan->launch_count; i++) {
        gw_launch *launch = &plan->launches[i];
        gw_choice choice;
        gw_launch_pose(launch, plan, &nowhere);
        GW_TRY(gw_op_choose(launch->op, &plan->graph->device, &launch->call.problem, &choice, err));
        launch->kernel = choice.kernel;
        launch->call.tactic = choice.tactic;
        launch->workspace.bytes = (int64_t)choice.workspace_bytes;
        size_results(plan, launch);
    }
    return GW_OK;
}

/* Takes the lowest gap that is large enough, and returns the buffer's end. */
static int64_t place(gw_buffer **in_use, gw_buffer *buffer)
{
    if (buffer->bytes == 0)
        return 0;
    gw_buffer **link = in_use;
    for (; *link && (*link)->offset - buffer->offset < buffer->bytes; link = &(*link)->above)
        buffer->offset = gw_round_up((*link)->offset + (*link)->bytes, GW_PLACEMENT_ALIGNMENT);
    buffer->above = *link;
    *link = buffer;
    return gw_round_up(buffer->offset + buffer->bytes, GW_PLACEMENT_ALIGNMENT);
}

/* A kernel writes nothing until its predecessor has ended, so the next launch may reuse what this one read last. */
static void place_buffers(gw_plan *plan)
{
    gw_buffer *in_use = NULL;
    for (int32_t i = 0; i < plan->launch_count; i++) {
        gw_launch *launch = &plan->launches[i];
        gw_buffer *const buffers[] = {&launch->y, &launch->moments, &launch->workspace};
        for (size_t b = 0; b < GW_COUNT(buffers); b++)
            plan->arena_bytes = gw_max(plan->arena_bytes, place(&in_use, buffers[b]));
        for (gw_buffer **link = &in_use; *link;) {
            if ((*link)->last == i)
                *link = (*link)->above;
            else
                link = &(*link)->above;
        }
    }
}

static gw_plan *list_launches(const gw_graph *graph, gw_bucket bucket)
{
    const int32_t last_step = graph->outputs[bucket.output];
    int32_t *launch_of = gw_alloc((size_t)last_step + 1, sizeof *launch_of);
    if (!launch_of)
        return NULL;
    const int32_t count = number_launches(graph, last_step, launch_of);
    gw_plan *plan = gw_alloc(1, sizeof *plan + (size_t)count * sizeof *plan->launches);
    if (plan) {
        plan->graph = graph;
        plan->bucket = bucket;
        plan->launch_count = count;
        link_launches(plan, last_step, launch_of);
    }
    gw_free(launch_of);
    return plan;
}

gw_status gw_plan_create(const gw_graph *graph, gw_bucket bucket, gw_plan **out, gw_error *err)
{
    *out = NULL;
    gw_plan *plan = list_launches(graph, bucket);
    if (!plan)
        return GW_OUT_OF_MEMORY(err);
    gw_status status = choose_kernels(plan, err);
    if (status != GW_OK) {
        gw_plan_destroy(plan);
        return status;
    }
    place_buffers(plan);
    *out = plan;
    return GW_OK;
}

void gw_plan_destroy(gw_plan *plan)
{
    if (plan)
        gw_recording_destroy(plan->recording);
    gw_free(plan);
}

void gw_plan_bind(gw_plan *plan, const gw_plan_memory *memory)
{
    for (int32_t i = 0; i < plan->launch_count; i++)
        gw_launch_pose(&plan->launches[i], plan, memory);
}

gw_status gw_plan_enqueue(const gw_plan *plan, const gw_stream *stream, gw_error *err)
{
    gw_status status = GW_OK;
    int previous = gw_stream_enter(stream);
    for (int32_t i = 0; i < plan->launch_count && status == GW_OK; i++) {
        const gw_launch *launch = &plan->launches[i];
        /* The inputs' copy ends before anything else starts, which makes them constants for all later kernels. */
        gw_stream own = *stream;
        own.overlap = stream->overlap && !(i > 0 && !launch[-1].step);
        status = launch->kernel->run(&own, &launch->call, err);
        if (status != GW_OK)
            gw_error_prefix(err, "%s kernel %s", launch->op->name, launch->kernel->name);
    }
    gw_stream_leave(stream, previous);
    return status;
}
