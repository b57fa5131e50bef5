/* Lays every step's constants out in one block, in the order in which a run reads them, and fills it. */
#include "ops/gemm.h"
#include "plan/loader.h"
#include "plan/steps.h"

#include <stdalign.h>

void *gw_placeholder(void)
{
    static alignas(GW_PLACEMENT_ALIGNMENT) char placeholder[GW_PLACEMENT_ALIGNMENT];
    return placeholder;
}

typedef struct cursor {
    char *block;
    size_t used;
    int64_t borrowed_bytes;
} cursor;

static void *claim(cursor *at, size_t bytes)
{
    void *address = at->block ? at->block + at->used : gw_placeholder();
    at->used += (size_t)gw_round_up((int64_t)bytes, GW_PLACEMENT_ALIGNMENT);
    return address;
}

/* Where one of the steps before `reader` holds this table; absent if none does. */
static gw_matrix find_table(const gw_graph *graph, const gw_step *reader, const gw_tensor *table)
{
    for (const gw_step *step = graph->steps; step < reader; step++)
        for (int i = 0; i < step->lookup_count; i++)
            if (step->lookups[i]->table.data == table->data && step->lookups[i]->table.rows == table->rows &&
                step->width == table->columns)
                return step->constants.tables[i];
    return (gw_matrix){0};
}

static gw_matrix place_table(const gw_graph *graph, const gw_tensor *table, cursor *at)
{
    int64_t elements = table->rows * table->columns;
    if (gw_graph_copies(graph))
        return (gw_matrix){claim(at, (size_t)(elements * gw_dtype_size(graph->dtype))), table->columns, graph->dtype};
    /* Only the rows that are looked up ever leave the file. */
    at->borrowed_bytes += elements * gw_dtype_size(table->dtype);
    return (gw_matrix){(void *)table->data, table->columns, table->dtype};
}

static bool needs_bias(const gw_step *gemm)
{
    const gw_linear_weights *linear = &gemm->node->linear;
    for (int part = 0; part < linear->parts; part++)
        if (linear->bias[part].data)
            return true;
    return (gemm->x_norm && !gemm->x_norm->rms) || (gemm->addend_norm && !gemm->addend_norm->rms);
}

/* A CPU's lookups read the file, so there the layer's own copy is the only one in memory. */
static gw_matrix find_tied_weights(const gw_graph *graph, const gw_step *gemm)
{
    const gw_linear_weights *linear = &gemm->node->linear;
    bool may_be_tied = gw_graph_copies(graph) && gemm == &graph->steps[graph->outputs[GW_NEXT_TOKEN_LOGITS]] &&
                       linear->parts == 1 && linear->scale == 0 && !linear->weight[0].transposed;
    return may_be_tied ? find_table(graph, gemm, &linear->weight[0]) : (gw_matrix){0};
}

static void place_gemm(const gw_graph *graph, gw_step *step, cursor *at)
{
    gw_constants *constants = &step->constants;
    const gw_step *x = &graph->steps[step->x];
    constants->layout = graph->mimics_gpu ? GW_WEIGHT_ROWS : gw_gemm_weight_layout(&graph->device, x->dtype);
    constants->weights = find_tied_weights(graph, step);
    constants->shared_weights = constants->weights.data != NULL;
    if (!constants->shared_weights) {
        size_t bytes = gw_gemm_weight_bytes(constants->layout, x->dtype, step->width, x->width);
        constants->weights = (gw_matrix){claim(at, bytes), x->width, x->dtype};
    }
    constants->bias = needs_bias(step) ? claim(at, (size_t)step->width * sizeof(float)) : NULL;
}

/* Its heads one after another; empty where the step has none. */
static gw_tensor relative_bias_of(const gw_step *step)
{
    if (step->kind != GW_STEP_ATTENTION)
        return (gw_tensor){0};
    const gw_tensor *bias = &step->node->attention.bias;
    return (gw_tensor){.data = bias->data, .rows = 1, .columns = bias->rows * bias->columns, .dtype = bias->dtype};
}

static void place_step(const gw_graph *graph, gw_step *step, cursor *at)
{
    gw_constants *constants = &step->constants;
    size_t vector_bytes = (size_t)step->width * sizeof(float);
    for (int i = 0; i < step->lookup_count; i++) {
        const gw_matrix held = find_table(graph, step, &step->lookups[i]->table);
        constants->shared_tables[i] = held.data != NULL;
        constants->tables[i] = held.data ? held : place_table(graph, &step->lookups[i]->table, at);
    }
    if (step->kind == GW_STEP_GEMM)
        place_gemm(graph, step, at);
    const gw_tensor relative_bias = relative_bias_of(step);
    if (relative_bias.data)
        constants->bias = claim(at, (size_t)relative_bias.columns * sizeof(float));
    constants->gain = step->norm || step->addend_norm ? claim(at, vector_bytes) : NULL;
    constants->shift = step->norm && !step->norm->rms ? claim(at, vector_bytes) : NULL;
}

/* Returns the bytes that the constants take. A NULL block only measures them. */
static size_t place_weights(gw_graph *graph, void *block)
{
    cursor at = {.block = block};
    for (int32_t number = 1; number < graph->step_count; number++)
        place_step(graph, &graph->steps[number], &at);
    graph->weight_bytes = (int64_t)at.used + at.borrowed_bytes;
    return at.used;
}

static gw_status load_step(const gw_graph *graph, const gw_step *step, gw_loader *loader, gw_error *err)
{
    const gw_constants *constants = &step->constants;
    for (int i = 0; i < GW_MAX_LOOKUPS && step->lookups[i] && gw_graph_copies(graph); i++) {
        if (constants->shared_tables[i])
            continue;
        gw_matrix_recipe table = {.source = &(gw_linear_weights){.parts = 1, .weight = {step->lookups[i]->table}},
                                  .weights = constants->tables[i],
                                  .layout = GW_WEIGHT_ROWS};
        GW_TRY(gw_load_matrix(loader, &table, err));
    }
    if (step->kind == GW_STEP_GEMM) {
        gw_matrix_recipe linear = {.source = &step->node->linear,
                                   .x_norm = step->x_norm,
                                   .extra_bias =
                                       step->addend_norm && !step->addend_norm->rms ? &step->addend_norm->shift : NULL,
                                   .weights = constants->shared_weights ? (gw_matrix){0} : constants->weights,
                                   .layout = constants->layout,
                                   .bias = constants->bias};
        GW_TRY(gw_load_matrix(loader, &linear, err));
    }
    if (step->addend_norm)
        GW_TRY(gw_load_vector(loader, constants->gain, &step->addend_norm->gain, err));
    if (step->norm)
        GW_TRY(gw_load_vector(loader, constants->gain, &step->norm->gain, err));
    if (step->norm && !step->norm->rms)
        GW_TRY(gw_load_vector(loader, constants->shift, &step->norm->shift, err));
    const gw_tensor relative_bias = relative_bias_of(step);
    return relative_bias.data ? gw_load_vector(loader, constants->bias, &relative_bias, err) : GW_OK;
}

gw_status gw_graph_load_weights(gw_graph *graph, int threads, gw_error *err)
{
    GW_TRY(gw_device_alloc(&graph->device, place_weights(graph, NULL), &graph->constants, err));
    (void)place_weights(graph, graph->constants);

    gw_loader *loader;
    GW_TRY(gw_loader_create(&graph->device, gw_graph_copies(graph), threads, &loader, err));
    gw_status status = GW_OK;
    for (int32_t number = 1; number < graph->step_count && status == GW_OK; number++)
        status = load_step(graph, &graph->steps[number], loader, err);
    gw_loader_destroy(loader);
    return status;
}
