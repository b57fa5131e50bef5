/* A graph's steps for one bucket: the kernel and tactic of each, and where its buffers lie. */
#pragma once

#include "ops/op.h"
#include "plan/bucket.h"
#include "plan/steps.h"

/* A stretch of the activation arena, in use from its own launch to the `last` that reads it. */
typedef struct gw_buffer {
    int64_t bytes, offset;
    int32_t last;
    struct gw_buffer *above; /* while placing: the next in use, by offset */
} gw_buffer;

typedef struct gw_launch {
    const gw_step *step; /* NULL for the copy of the input block */
    const gw_op *op;
    const gw_kernel *kernel;
    gw_call call;
    const struct gw_launch *x, *addend; /* the launches that write its operands */
    gw_buffer y, moments, workspace;
} gw_launch;

typedef struct gw_plan_memory {
    void *arena;          /* on the device */
    void *input, *output; /* mapped */
} gw_plan_memory;

typedef struct gw_plan {
    const gw_graph *graph;
    gw_bucket bucket;
    gw_input_layout input;
    int64_t arena_bytes;
    int64_t output_bytes; /* of pooled rows, which go straight to mapped memory; rows of tokens stay in the arena */
    gw_recording *recording;
    int32_t launch_count;
    gw_launch launches[];
} gw_plan;

/* Chooses kernels and places buffers, without touching the device. The graph is fused and has this output. */
gw_status gw_plan_create(const gw_graph *graph, gw_bucket bucket, gw_plan **out, gw_error *err);
void gw_plan_destroy(gw_plan *plan);

/* Points every launch at memory of the sizes that the plan asks for. */
void gw_plan_bind(gw_plan *plan, const gw_plan_memory *memory);

/* Runs a bound plan's kernels one by one. */
gw_status gw_plan_enqueue(const gw_plan *plan, const gw_stream *stream, gw_error *err);

/* Where the last launch leaves the output's rows. */
void *gw_plan_result(const gw_plan *plan, const gw_plan_memory *memory);

/* Writes a launch's op and problem. Launches before it have their tactics. */
void gw_launch_pose(gw_launch *launch, const gw_plan *plan, const gw_plan_memory *memory);

/* Fails unless the graph is finished and has this output. */
gw_status gw_graph_require_output(const gw_graph *graph, gw_output output, gw_error *err);
