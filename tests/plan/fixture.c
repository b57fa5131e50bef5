#include "fixture.h"

#include <math.h>
#include <string.h>

gw_error last_error;

static const gw_dtype dtypes[] = {GW_F32, GW_F16, GW_BF16};

void assert_reason_has(const char *words)
{
    if (!strstr(last_error.reason, words))
        fail_msg("\"%s\" lacks \"%s\"", last_error.reason, words);
}

backend cpu_backend(gw_dtype dtype, bool mimics_gpu)
{
    backend on = {.dtype = dtype, .mimics_gpu = mimics_gpu};
    assert_ok(gw_device_find("cpu", NULL, NULL, &on.device, &last_error));
    on.device.processors = 2;
    return on;
}

void on_every_backend(void (*test)(fixture *f))
{
    for (size_t i = 0; i < GW_COUNT(dtypes); i++) {
        backend ways[] = {cpu_backend(dtypes[i], false), cpu_backend(dtypes[i], true), {.dtype = dtypes[i]}};
        size_t count = gw_device_find("cuda", NULL, NULL, &ways[2].device, NULL) == GW_OK ? 3 : 2;
        for (size_t way = 0; way < count; way++) {
            fixture f = fixture_open(ways[way], 1);
            test(&f);
            fixture_close(&f);
        }
    }
}

fixture fixture_open(backend on, uint64_t seed)
{
    fixture f = {.on = on, .random = seed};
    assert_ok(gw_graph_create(&on.device, on.dtype, &f.graph, &last_error));
    f.graph->mimics_gpu = on.mimics_gpu;
    return f;
}

void fixture_finish(fixture *f)
{
    assert_ok(gw_graph_finish(f->graph, 2, &last_error));
    assert_ok(gw_runner_create(f->graph, &f->runner, &last_error));
}

void fixture_close(fixture *f)
{
    gw_runner_destroy(f->runner);
    gw_graph_destroy(f->graph);
    gw_arena_release(&f->arena);
}

int32_t random_below(fixture *f, int32_t limit)
{
    f->random = f->random * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((f->random >> 33) % (uint64_t)limit);
}

gw_tensor random_tensor(fixture *f, int64_t rows, int64_t columns, float centre, float spread)
{
    const size_t count = (size_t)(rows * columns);
    const gw_dtype dtype = dtypes[random_below(f, GW_COUNT(dtypes))];
    float *values = gw_arena_alloc(&f->arena, count, sizeof *values);
    char *stored = (char *)gw_arena_alloc(&f->arena, count + 1, sizeof *values) + 1;
    for (size_t i = 0; i < count; i++)
        values[i] = centre + spread * ((float)random_below(f, 1 << 20) / (1 << 19) - 1);
    gw_narrow(stored, dtype, values, count);
    return (gw_tensor){.data = stored, .rows = rows, .columns = columns, .dtype = dtype};
}

gw_value random_lookup(fixture *f, int64_t width, gw_index index)
{
    gw_tensor table = random_tensor(f, VOCABULARY, width, 0.1f, 1);
    return gw_lookup(f->graph, &table, index);
}

gw_value random_linear(fixture *f, gw_value x, int32_t parts, int64_t part_width)
{
    const int64_t k = gw_value_width(f->graph, x);
    gw_linear_weights weights = {.parts = parts};
    for (int part = 0; part < parts; part++) {
        weights.weight[part] = random_tensor(f, part_width, k, 0, sqrtf(3.0f / (float)k));
        if (random_below(f, 3))
            weights.bias[part] = random_tensor(f, 1, part_width, 0.3f, 0.5f);
    }
    return gw_linear(f->graph, x, &weights);
}

gw_value random_norm(fixture *f, gw_value x)
{
    const int64_t width = gw_value_width(f->graph, x);
    /* Epsilons large enough to show if two norms were confused. */
    gw_norm_weights weights = {.epsilon = 0.05f * (float)(1 + random_below(f, 4))};
    weights.gain = random_tensor(f, 1, width, 1, 0.5f);
    weights.shift = random_tensor(f, 1, width, 0, 0.5f);
    return gw_layer_norm(f->graph, x, &weights);
}

gw_batch random_batch(fixture *f, const int32_t *lengths, int32_t sequences)
{
    int32_t *offsets = gw_arena_alloc(&f->arena, (size_t)sequences + 1, sizeof *offsets);
    for (int32_t i = 0; i < sequences; i++)
        offsets[i + 1] = offsets[i] + lengths[i];
    gw_batch batch = {.sequences = sequences, .offsets = offsets, .prompt_tokens = random_below(f, 3)};
    for (int index = 0; index < GW_INDICES; index++) {
        if (index == GW_TYPE_IDS && random_below(f, 2))
            continue;
        int32_t *indices = gw_arena_alloc(&f->arena, (size_t)offsets[sequences], sizeof *indices);
        for (int32_t token = 0; token < offsets[sequences]; token++)
            indices[token] = random_below(f, VOCABULARY);
        batch.indices[index] = indices;
    }
    return batch;
}

static gw_value attend(fixture *f, gw_value x, int32_t heads, bool causal)
{
    const int64_t width = gw_value_width(f->graph, x);
    gw_value qkv = random_linear(f, x, 3, width);
    return random_linear(f, gw_self_attention(f->graph, qkv, heads, sqrtf((float)heads / (float)width), causal), 1,
                         width);
}

static gw_value feed_forward(fixture *f, gw_value x)
{
    const int64_t width = gw_value_width(f->graph, x);
    return random_linear(f, gw_activate(f->graph, random_linear(f, x, 1, 2 * width), GW_GELU), 1, width);
}

void record_transformer(fixture *f, int layers, int64_t width, int32_t heads, bool pre_norm)
{
    gw_graph *graph = f->graph;
    gw_value x = random_lookup(f, width, GW_TOKEN_IDS);
    x = gw_add(graph, x, random_lookup(f, width, GW_TYPE_IDS));
    x = gw_add(graph, x, random_lookup(f, width, GW_POSITIONS));
    if (!pre_norm)
        x = random_norm(f, x);
    for (int layer = 0; layer < layers; layer++) {
        if (pre_norm) {
            x = gw_add(graph, x, attend(f, random_norm(f, x), heads, true));
            x = gw_add(graph, x, feed_forward(f, random_norm(f, x)));
        } else {
            x = random_norm(f, gw_add(graph, attend(f, x, heads, false), x));
            x = random_norm(f, gw_add(graph, x, feed_forward(f, x)));
        }
    }
    if (pre_norm)
        x = random_norm(f, x);
    gw_graph_set_output(graph, GW_HIDDEN_STATES, x);

    const gw_pooling mean = GW_POOL_MEAN, first = GW_POOL_FIRST;
    gw_graph_set_output(graph, GW_EMBEDDINGS, gw_unit_length(graph, gw_pool_tokens(graph, x, &mean, 1, true)));
    gw_value pooled = random_linear(f, gw_pool_tokens(graph, x, &first, 1, false), 1, width);
    gw_graph_set_output(graph, GW_LOGITS, random_linear(f, gw_activate(graph, pooled, GW_TANH), 1, 3));
}

int64_t output_rows(const fixture *f, gw_output output, const gw_batch *batch)
{
    return f->graph->steps[f->graph->outputs[output]].pooled ? batch->sequences : batch->offsets[batch->sequences];
}

float *run(fixture *f, gw_output output, const gw_batch *batch)
{
    const int64_t count = output_rows(f, output, batch) * gw_graph_output_width(f->graph, output);
    float *out = gw_arena_alloc(&f->arena, (size_t)count + 1, sizeof *out);
    for (int64_t i = 0; i <= count; i++)
        out[i] = NAN;
    assert_ok(gw_runner_start(f->runner, output, batch, &last_error));
    assert_ok(gw_runner_collect(f->runner, out, &last_error));
    assert_true(isnan(out[count]));
    return out;
}

/* Each node rounds once or twice, and the errors add as a random walk. In FP32 a node's long sums and its
 * approximations of exp and erf are worth some 16 roundings. */
void assert_close(const fixture *f, const float *got, const double *want, int64_t count)
{
    const double unit = f->on.dtype == GW_BF16 ? 0x1p-8 : f->on.dtype == GW_F16 ? 0x1p-11 : 16 * 0x1p-24;
    double scale = 0.25;
    for (int64_t i = 0; i < count; i++)
        scale = fmax(scale, fabs(want[i]));
    const double bound = 2 * unit * sqrt(f->graph->node_count) * scale;
    for (int64_t i = 0; i < count; i++)
        if (!(fabs(got[i] - want[i]) <= bound))
            fail_msg("%s%s, %s: element %ld of %ld is %g, not within %g of %g", f->on.device.name,
                     f->on.mimics_gpu ? " as a GPU" : "", gw_dtype_name(f->on.dtype), (long)i, (long)count, got[i],
                     bound, want[i]);
}

void assert_matches_reference(fixture *f, gw_output output, const gw_batch *batch)
{
    const int64_t count = output_rows(f, output, batch) * gw_graph_output_width(f->graph, output);
    assert_close(f, run(f, output, batch), reference(f, output, batch), count);
}
