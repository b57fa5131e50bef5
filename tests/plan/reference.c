#include "fixture.h"

#include <math.h>

static double *widened(fixture *f, const gw_tensor *tensor)
{
    const size_t count = (size_t)(tensor->rows * tensor->columns);
    float *floats = gw_arena_alloc(&f->arena, count, sizeof *floats);
    double *doubles = gw_arena_alloc(&f->arena, count, sizeof *doubles);
    gw_widen(floats, tensor->data, tensor->dtype, count);
    for (size_t i = 0; i < count; i++)
        doubles[i] = floats[i];
    return doubles;
}

static double dot(const double *a, const double *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double activate(gw_activation activation, double x)
{
    switch (activation) {
    case GW_GELU:
        return x * (1 + erf(x / sqrt(2))) / 2;
    case GW_RELU:
        return fmax(x, 0);
    case GW_TANH:
        return tanh(x);
    default:
        fail_msg("the reference lacks activation %d", (int)activation);
        return NAN;
    }
}

/* One node's operands and result. */
typedef struct evaluation {
    const gw_node *node;
    const gw_batch *batch;
    const double *x, *addend;
    double *y;
    int64_t rows, width, x_width;
} evaluation;

static void look_up(fixture *f, const evaluation *e)
{
    const double *table = widened(f, &e->node->lookup.table);
    const int32_t *indices = e->batch->indices[e->node->lookup.index];
    for (int64_t i = 0; i < e->rows * e->width; i++)
        e->y[i] = table[(indices ? indices[i / e->width] : 0) * e->width + i % e->width];
}

static void layer_norm(fixture *f, const evaluation *e)
{
    const double *gain = widened(f, &e->node->norm.gain), *shift = widened(f, &e->node->norm.shift);
    for (int64_t row = 0; row < e->rows; row++) {
        const double *x = e->x + row * e->width;
        double mean = 0;
        for (int64_t i = 0; i < e->width; i++)
            mean += x[i] / (double)e->width;
        double deviation = sqrt(dot(x, x, e->width) / (double)e->width - mean * mean + e->node->norm.epsilon);
        for (int64_t i = 0; i < e->width; i++)
            e->y[row * e->width + i] = (x[i] - mean) / deviation * gain[i] + shift[i];
    }
}

static void linear(fixture *f, const evaluation *e)
{
    const gw_linear_weights *weights = &e->node->linear;
    int64_t column = 0;
    for (int part = 0; part < weights->parts; part++) {
        const double *w = widened(f, &weights->weight[part]);
        const double *bias = weights->bias[part].data ? widened(f, &weights->bias[part]) : NULL;
        for (int64_t j = 0; j < weights->weight[part].rows; j++, column++)
            for (int64_t row = 0; row < e->rows; row++)
                e->y[row * e->width + column] =
                    dot(e->x + row * e->x_width, w + j * e->x_width, e->x_width) + (bias ? bias[j] : 0);
    }
}

static void attend_to(const evaluation *e, int64_t query, int64_t first_key, int64_t end_key)
{
    const int64_t size = e->width / e->node->attention.heads;
    for (int64_t start = 0; start < e->width; start += size) {
        double total = 0, *y = e->y + query * e->width + start;
        for (int64_t key = first_key; key < end_key; key++) {
            const double *k = e->x + key * e->x_width + e->width + start, *v = k + e->width;
            double weight = exp(e->node->attention.scale * dot(e->x + query * e->x_width + start, k, size));
            total += weight;
            for (int64_t i = 0; i < size; i++)
                y[i] += weight * v[i];
        }
        for (int64_t i = 0; i < size; i++)
            y[i] /= total;
    }
}

static void attention(const evaluation *e)
{
    const int32_t *offsets = e->batch->offsets;
    for (int32_t b = 0; b < e->batch->sequences; b++)
        for (int64_t query = offsets[b]; query < offsets[b + 1]; query++)
            attend_to(e, query, offsets[b], e->node->attention.causal ? query + 1 : offsets[b + 1]);
}

static double pooling_weight(gw_pooling mode, int64_t token, int64_t count)
{
    if (mode == GW_POOL_MEAN)
        return 1 / (double)count;
    assert_true(mode == GW_POOL_FIRST || mode == GW_POOL_LAST);
    return token == (mode == GW_POOL_FIRST ? 0 : count - 1);
}

static void pool(const evaluation *e)
{
    for (int64_t b = 0; b < e->rows; b++) {
        const int64_t first = e->batch->offsets[b] + (e->node->pool.skip_prompt ? e->batch->prompt_tokens : 0);
        const int64_t count = e->batch->offsets[b + 1] - first;
        for (int64_t token = 0; token < count; token++)
            for (int64_t i = 0; i < e->width; i++)
                e->y[b * e->width + i] += pooling_weight(e->node->pool.modes[i / e->x_width], token, count) *
                                          e->x[(first + token) * e->x_width + i % e->x_width];
    }
}

static double element(const evaluation *e, int64_t i)
{
    if (e->node->kind == GW_NODE_ADD)
        return e->x[i] + e->addend[i];
    if (e->node->kind == GW_NODE_ACTIVATE)
        return activate(e->node->activation, e->x[i]);
    const double *row = e->x + i - i % e->width;
    return e->x[i] / fmax(sqrt(dot(row, row, e->width)), 1e-12);
}

static void evaluate(fixture *f, const evaluation *e)
{
    switch (e->node->kind) {
    case GW_NODE_LOOKUP:
        look_up(f, e);
        break;
    case GW_NODE_LAYER_NORM:
        layer_norm(f, e);
        break;
    case GW_NODE_LINEAR:
        linear(f, e);
        break;
    case GW_NODE_ATTENTION:
        attention(e);
        break;
    case GW_NODE_POOL:
        pool(e);
        break;
    default:
        for (int64_t i = 0; i < e->rows * e->width; i++)
            e->y[i] = element(e, i);
    }
}

double *reference(fixture *f, gw_output output, const gw_batch *batch)
{
    const gw_graph *graph = f->graph;
    /* A step past the nodes converts an output to FP32. */
    int32_t last = graph->outputs[output];
    if (last >= graph->node_count)
        last = graph->steps[last].x;

    double **values = (double **)gw_arena_alloc(&f->arena, (size_t)last + 1, sizeof *values);
    for (int32_t number = 1; number <= last; number++) {
        const gw_node *node = &graph->nodes[number];
        const int64_t rows = node->pooled ? batch->sequences : batch->offsets[batch->sequences];
        values[number] = gw_arena_alloc(&f->arena, (size_t)(rows * node->width), sizeof **values);
        evaluate(f, &(evaluation){node, batch, values[node->x], values[node->addend], values[number], rows, node->width,
                                  graph->nodes[node->x].width});
    }
    return values[last];
}
