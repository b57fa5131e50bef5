/* States each launch of a plan as a problem of its op. */
#include "ops/gemm.h"
#include "plan/plan.h"

typedef struct site {
    const gw_plan *plan;
    const gw_plan_memory *memory;
    const int32_t *words; /* the input block, where kernels read it */
    int64_t rows;
    const int32_t *live_rows;
} site;

static void *address(const gw_plan_memory *memory, const gw_buffer *buffer)
{
    return (char *)memory->arena + buffer->offset;
}

void *gw_plan_result(const gw_plan *plan, const gw_plan_memory *memory)
{
    return plan->output_bytes ? memory->output : address(memory, &plan->launches[plan->launch_count - 1].y);
}

static gw_matrix result_of(const site *at, const gw_launch *launch)
{
    if (!launch)
        return (gw_matrix){0};
    bool is_last = launch == &at->plan->launches[at->plan->launch_count - 1];
    void *data = is_last ? gw_plan_result(at->plan, at->memory) : address(at->memory, &launch->y);
    return (gw_matrix){data, launch->step->width, launch->step->dtype};
}

static gw_row_moments moments_of(const site *at, const gw_launch *writer, const gw_norm_weights *norm)
{
    if (!norm)
        return (gw_row_moments){0};
    return (gw_row_moments){.sums = address(at->memory, &writer->moments),
                            .parts = gw_gemm_moment_parts(&writer->call.problem.gemm, writer->call.tactic),
                            .epsilon = norm->epsilon};
}

static gw_norm_constants norm_of(const gw_step *step)
{
    if (!step->norm)
        return (gw_norm_constants){0};
    return (gw_norm_constants){step->constants.gain, step->constants.shift, step->norm->epsilon};
}

static gw_embedding_problem embedding(const site *at, const gw_launch *launch)
{
    const gw_step *step = launch->step;
    gw_embedding_problem problem = {.rows = at->rows,
                                    .width = step->width,
                                    .live_rows = at->live_rows,
                                    .lookups = step->lookup_count,
                                    .norm = norm_of(step),
                                    .y = result_of(at, launch)};
    for (int i = 0; i < step->lookup_count; i++) {
        problem.tables[i] = step->constants.tables[i];
        problem.indices[i] = at->words + at->plan->input.indices[step->lookups[i]->index];
    }
    return problem;
}

static gw_gemm_problem gemm(const site *at, const gw_launch *launch)
{
    const gw_step *step = launch->step;
    return (gw_gemm_problem){.m = at->rows,
                             .n = step->width,
                             .k = launch->x->step->width,
                             .live_rows = at->live_rows,
                             .x = result_of(at, launch->x),
                             .w = step->constants.weights,
                             .y = result_of(at, launch),
                             .w_layout = step->constants.layout,
                             .constant_weights = true,
                             .bias = step->constants.bias,
                             .activation = step->activation,
                             .residual = result_of(at, launch->addend),
                             .x_moments = moments_of(at, launch->x, step->x_norm),
                             .residual_moments = moments_of(at, launch->addend, step->addend_norm),
                             .residual_gain = step->constants.gain,
                             .y_moments = step->leaves_moments ? address(at->memory, &launch->moments) : NULL};
}

static gw_attention_problem attention(const site *at, const gw_launch *launch)
{
    const gw_attention_node *node = &launch->step->node->attention;
    const gw_matrix qkv = {address(at->memory, &launch->x->y), launch->x->step->width, launch->x->step->dtype};
    const gw_matrix out = result_of(at, launch);
    const int64_t width = launch->step->width, head_size = width / node->heads;
    return (gw_attention_problem){.sequences = at->plan->bucket.sequences,
                                  .tokens = at->rows,
                                  .offsets = at->words + GW_WORD_OFFSETS,
                                  .constant_offsets = true,
                                  .heads = node->heads,
                                  .head_size = (int32_t)head_size,
                                  .dtype = out.dtype,
                                  .q = {gw_matrix_at(qkv, 0, 0), qkv.stride, head_size},
                                  .k = {gw_matrix_at(qkv, 0, width), qkv.stride, head_size},
                                  .v = {gw_matrix_at(qkv, 0, 2 * width), qkv.stride, head_size},
                                  .out = {out.data, out.stride, head_size},
                                  .scale = node->scale,
                                  .causal = node->causal};
}

static gw_norm_problem norm(const site *at, const gw_launch *launch)
{
    /* As in torch.nn.functional.normalize. */
    const gw_norm_constants unit_length = {.epsilon = 1e-12f};
    const gw_step *step = launch->step;
    return (gw_norm_problem){.rows = at->rows,
                             .width = step->width,
                             .live_rows = at->live_rows,
                             .x = result_of(at, launch->x),
                             .y = result_of(at, launch),
                             .kind = step->norm ? GW_LAYER_NORM : GW_UNIT_LENGTH,
                             .norm = step->norm ? norm_of(step) : unit_length};
}

static gw_pool_problem pool(const site *at, const gw_launch *launch)
{
    const gw_pool_node *node = &launch->step->node->pool;
    gw_pool_problem problem = {.sequences = at->rows,
                               .width = launch->x->step->width,
                               .offsets = at->words + GW_WORD_OFFSETS,
                               .skip = node->skip_prompt ? at->words + GW_WORD_PROMPT_TOKENS : NULL,
                               .mode_count = node->mode_count,
                               .x = result_of(at, launch->x),
                               .y = result_of(at, launch)};
    for (int i = 0; i < node->mode_count; i++)
        problem.modes[i] = node->modes[i];
    return problem;
}

static gw_elementwise_problem elementwise(const site *at, const gw_launch *launch)
{
    return (gw_elementwise_problem){.rows = at->rows,
                                    .width = launch->step->width,
                                    .live_rows = at->live_rows,
                                    .x = result_of(at, launch->x),
                                    .addend = result_of(at, launch->addend),
                                    .y = result_of(at, launch),
                                    .activation = launch->step->activation};
}

/* A kernel, because a memcpy node would keep the next kernel from overlapping it. */
static gw_elementwise_problem input_copy(const gw_plan *plan, const gw_plan_memory *memory)
{
    const int64_t words = plan->input.words;
    return (gw_elementwise_problem){.rows = 1,
                                    .width = words,
                                    .x = {memory->input, words, GW_F32},
                                    .y = {address(memory, &plan->launches[0].y), words, GW_F32}};
}

void gw_launch_pose(gw_launch *launch, const gw_plan *plan, const gw_plan_memory *memory)
{
    const int32_t *words = plan->launches[0].step ? memory->input : address(memory, &plan->launches[0].y);
    const bool pooled = launch->step && launch->step->pooled;
    const site at = {.plan = plan,
                     .memory = memory,
                     .words = words,
                     .rows = pooled ? plan->bucket.sequences : plan->bucket.tokens,
                     .live_rows = words + (pooled ? GW_WORD_SEQUENCES : GW_WORD_TOKENS)};
    gw_problem *problem = &launch->call.problem;
    launch->call.workspace = launch->workspace.bytes ? address(memory, &launch->workspace) : NULL;
    const gw_step_kind kind = launch->step ? launch->step->kind : GW_STEP_NONE;
    switch (kind) {
    case GW_STEP_NONE:
        launch->op = &gw_elementwise_op;
        problem->elementwise = input_copy(plan, memory);
        break;
    case GW_STEP_EMBEDDING:
        launch->op = &gw_embedding_op;
        problem->embedding = embedding(&at, launch);
        break;
    case GW_STEP_GEMM:
        launch->op = &gw_gemm_op;
        problem->gemm = gemm(&at, launch);
        break;
    case GW_STEP_ATTENTION:
        launch->op = &gw_attention_op;
        problem->attention = attention(&at, launch);
        break;
    case GW_STEP_NORM:
        launch->op = &gw_norm_op;
        problem->norm = norm(&at, launch);
        break;
    case GW_STEP_POOL:
        launch->op = &gw_pool_op;
        problem->pool = pool(&at, launch);
        break;
    case GW_STEP_ELEMENTWISE:
        launch->op = &gw_elementwise_op;
        problem->elementwise = elementwise(&at, launch);
        break;
    }
}
