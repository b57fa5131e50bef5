#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

/* One head of one beam. */
typedef struct site {
    const gw_beam_attention_problem *attention;
    int64_t input, row, head;
    int64_t shared; /* keys */
} site;

static gw_matrix head_of(const site *at, gw_heads heads)
{
    gw_matrix all = {heads.data, heads.token_stride, at->attention->dtype};
    return (gw_matrix){gw_matrix_at(all, 0, at->head * heads.head_stride), all.stride, all.dtype};
}

/* A key or a value of the beam's past, or its newest. FP32 is read in place. */
static const float *entry_at(const site *at, bool value, int64_t position, int64_t keys, float *spare)
{
    const gw_beam_attention_problem *attention = at->attention;
    const gw_beam_cache *cache = &attention->cache;
    gw_heads heads = value ? attention->v : attention->k;
    int64_t token = attention->offsets[at->input] + position;
    if (position >= at->shared && position == keys - 1) {
        heads = value ? cache->new_v : cache->new_k;
        token = at->row;
    } else if (position >= at->shared) {
        heads = value ? cache->v : cache->k;
        token = gw_cache_entry(attention, position - at->shared,
                               at->input * attention->beams + cache->slots[at->row * cache->slots_stride + position]);
    }
    const void *stored = gw_matrix_at(head_of(at, heads), token, 0);
    if (attention->dtype == GW_F32 && (uintptr_t)stored % sizeof(float) == 0)
        return stored;
    gw_widen(spare, stored, attention->dtype, (size_t)attention->head_size);
    return spare;
}

static void attend_beam(const site *at, float *scratch)
{
    const gw_beam_attention_problem *attention = at->attention;
    const gw_beam_cache *cache = &attention->cache;
    const int64_t size = attention->head_size, keys = cache->lengths ? cache->lengths[at->input] : at->shared;
    float *query = scratch, *spare = query + size, *result = spare + size, *scores = result + size;

    gw_row_load(query, head_of(at, attention->q), at->row, 0, size);
    for (int64_t j = 0; j < keys; j++) {
        scores[j] = attention->scale * gw_row_dot(query, entry_at(at, false, j, keys, spare), size);
        if (attention->bias.values)
            scores[j] += gw_relative_bias_at(attention->bias, at->head, j - (keys - 1));
    }
    gw_row_softmax(scores, keys);
    gw_row_fill(result, 0, size);
    for (int64_t j = 0; j < keys; j++)
        gw_row_add(result, scores[j], entry_at(at, true, j, keys, spare), size);
    gw_row_store(head_of(at, attention->out), at->row, 0, result, size);

    if (cache->lengths) {
        const int64_t entry = gw_cache_entry(attention, keys - 1 - at->shared, at->row);
        gw_row_store(head_of(at, cache->k), entry, 0, entry_at(at, false, keys - 1, keys, spare), size);
        gw_row_store(head_of(at, cache->v), entry, 0, entry_at(at, true, keys - 1, keys, spare), size);
    }
}

/* An input's beams go one after another, so that the keys which they share stay in the processor's cache. */
static void attend_head(const gw_call *call, int64_t item, float *scratch)
{
    const gw_beam_attention_problem *attention = &call->problem.beam_attention;
    site at = {.attention = attention, .input = item / attention->heads, .head = item % attention->heads};
    if (attention->done && attention->done[at.input])
        return;
    at.shared = attention->shared_keys ? attention->shared_keys
                                       : attention->offsets[at.input + 1] - attention->offsets[at.input];
    for (at.row = at.input * attention->beams; at.row < (at.input + 1) * attention->beams; at.row++)
        attend_beam(&at, scratch);
}

static int64_t scratch_floats(const gw_beam_attention_problem *attention)
{
    return 3 * (int64_t)attention->head_size + attention->tokens + attention->cache.capacity;
}

size_t gw_beam_attention_cpu_plain_workspace(const gw_device *device, const gw_problem *problem)
{
    return gw_scratch_bytes(device, scratch_floats(&problem->beam_attention));
}

gw_status gw_beam_attention_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_beam_attention_problem *attention = &call->problem.beam_attention;
    int64_t keys = attention->cache.lengths ? attention->cache.lengths[0] : gw_keys_an_input(attention);
    int64_t heads = attention->inputs * attention->heads;
    int64_t elements = 2 * attention->beams * (keys + 1) * attention->head_size;
    gw_run_items(stream, call, (gw_items){attend_head, heads, elements, scratch_floats(attention)});
    return GW_OK;
}
