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
    return gemm->x_norm || gemm->addend_norm;
}

static void place_step(const gw_graph *graph, gw_step *step, cursor *at)
{
    gw_constants *constants = &step->constants;
    size_t vector_bytes = (size_t)step->width * sizeof(float);
    for (int i = 0; i < step->lookup_count; i++)
        constants->tables[i] = place_table(graph, &step->lookups[i]->table, at);
    if (step->kind == GW_STEP_GEMM) {
        int64_t k = graph->steps[step->x].width;
        constants->layout = graph->mimics_gpu ? GW_WEIGHT_ROWS : gw_gemm_weight_layout(&graph->device, step->dtype);
        size_t bytes = gw_gemm_weight_bytes(constants->layout, step->dtype, step->width, k);
        constants->weights = (gw_matrix){claim(at, bytes), k, step->dtype};
        constants->bias = needs_bias(step) ? claim(at, vector_bytes) : NULL;
    }
    constants->gain = step->norm || step->addend_norm ? claim(at, vector_bytes) : NULL;
    constants->shift = step->norm ? claim(at, vector_bytes) : NULL;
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
        gw_matrix_recipe table = {.source = &(gw_linear_weights){.parts = 1, .weight = {step->lookups[i]->table}},
                                  .weights = constants->tables[i],
                                  .layout = GW_WEIGHT_ROWS};
        GW_TRY(gw_load_matrix(loader, &table, err));
    }
    if (step->kind == GW_STEP_GEMM) {
        gw_matrix_recipe linear = {.source = &step->node->linear,
                                   .x_norm = step->x_norm,
                                   .extra_bias = step->addend_norm ? &step->addend_norm->shift : NULL,
                                   .weights = constants->weights,
                                   .layout = constants->layout,
                                   .bias = constants->bias};
        GW_TRY(gw_load_matrix(loader, &linear, err));
    }
    if (step->addend_norm)
        GW_TRY(gw_load_vector(loader, constants->gain, &step->addend_norm->gain, err));
    if (step->norm) {
        GW_TRY(gw_load_vector(loader, constants->gain, &step->norm->gain, err));
        GW_TRY(gw_load_vector(loader, constants->shift, &step->norm->shift, err));
    }
    return GW_OK;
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
