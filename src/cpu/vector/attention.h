/* Fused FP32 attention with an online softmax.
 *
 * Everything is transposed, so that a lane is a query: S^T = K Q^T, then O^T += V^T P^T. The softmax then works down
 * the lanes with no sum across them, and K and V are only broadcast, so any head size and key count fills the vectors.
 *
 * Work    An item is one head of one block of a sequence's queries. It copies each block of keys and values once, for
 *         their rows lie far apart and would crowd a few sets of the cache, then takes its queries a tile at a time.
 * Scores  Only those of one tile of queries and one block of keys exist at once. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/functions.h"
#include "cpu/vector/tile.h"

#include <float.h>
#include <math.h>

/* Positions count from the start of the sequence. */
typedef struct head_work {
    const gw_attention_problem *attention;
    int64_t first_token, head, size;
    int64_t first_query, queries;
    int64_t first_key, keys; /* the block in hand */
    float *scratch;
    gw_attention_scratch at;
} head_work;

static float *head_row(const head_work *work, gw_heads heads, int64_t position)
{
    return (float *)heads.data + (work->first_token + position) * heads.token_stride + work->head * heads.head_stride;
}

/* A head's rows lie pages apart, where the processor does not fetch ahead by itself. */
static void fetch_row(const head_work *work, gw_heads heads, int64_t position)
{
    const float *row = head_row(work, heads, position);
    for (int64_t channel = 0; channel < work->size; channel += GW_PANEL_WIDTH)
        __builtin_prefetch(row + channel, 0, 2);
}

/* Q^T goes in panels, scaled, with zeros for the lanes that have no query. */
static void load_queries(const head_work *work)
{
    enum { ROWS_AHEAD = 4 };
    const float scale = work->attention->scale;
    for (int64_t query = 0; query < gw_round_up(work->queries, TILE_COLUMNS); query++) {
        if (query + ROWS_AHEAD < work->queries) {
            fetch_row(work, work->attention->q, work->first_query + query + ROWS_AHEAD);
            fetch_row(work, work->attention->k, query);
            fetch_row(work, work->attention->v, query);
            fetch_row(work, work->attention->out, work->first_query + query);
        }
        float *lane = work->scratch + work->at.queries + gw_panels_index(work->size, query, 0);
        const float *q = query < work->queries ? head_row(work, work->attention->q, work->first_query + query) : NULL;
        for (int64_t channel = 0; channel < work->size; channel++)
            lane[channel * GW_PANEL_WIDTH] = q ? scale * q[channel] : 0;
    }
}

static void load_keys_and_values(const head_work *work)
{
    const gw_heads k = work->attention->k, v = work->attention->v;
    for (int64_t key = 0; key < work->keys; key += TILE_ROWS)
        pack_rows(work->scratch + work->at.keys + key * gw_round_up(work->size, GW_QUAD),
                  head_row(work, k, work->first_key + key), k.token_stride, gw_min(TILE_ROWS, work->keys - key),
                  work->size);
    for (int64_t key = 0; key < work->keys; key++)
        memcpy(work->scratch + work->at.values + key * work->at.value_stride, head_row(work, v, work->first_key + key),
               (size_t)work->size * sizeof(float));
}

static void score_keys(const head_work *work, int64_t query, int64_t keys)
{
    tile_product product = {.depth = work->size,
                            .b = work->scratch + work->at.queries + query * work->size,
                            .b_panel = work->size * GW_PANEL_WIDTH};
    for (int64_t key = 0; key < keys; key += TILE_ROWS) {
        product.rows = gw_min(TILE_ROWS, keys - key);
        product.a = work->scratch + work->at.keys + key * gw_round_up(work->size, GW_QUAD);
        product.c = work->scratch + work->at.scores + key * TILE_COLUMNS;
        multiply_packed(&product);
    }
}

static void add_bias(const head_work *work, int64_t query, int64_t keys)
{
    int64_t distance = work->first_key - work->first_query - query;
    float *scores = work->scratch + work->at.scores;
    for (int64_t key = 0; key < keys; key++, scores += TILE_COLUMNS)
        for (int64_t lane = 0; lane < TILE_COLUMNS; lane++)
            scores[lane] += gw_relative_bias_at(work->attention->relative, work->head, distance + key - lane);
}

static void hide_later_keys(const head_work *work, int64_t query, int64_t keys)
{
    int64_t own_key = work->first_query + query - work->first_key; /* of the tile's first query */
    for (int64_t key = gw_max(own_key + 1, 0); key < keys; key++)
        for (int64_t lane = 0; lane < key - own_key; lane++)
            work->scratch[work->at.scores + key * TILE_COLUMNS + lane] = -INFINITY;
}

/* For one vector of a tile: turns scores into weights, and brings earlier blocks' sums to the new highest score. */
static void update_softmax(const head_work *work, int64_t query, int64_t lane, int64_t keys)
{
    float *scores = work->scratch + work->at.scores + lane;
    float *highest = work->scratch + work->at.highest + query + lane;
    float *total = work->scratch + work->at.total + query + lane;
    bool first = work->first_key == 0;

    /* Finite, so that scores of minus infinity weigh nothing even where a whole block has no others. */
    vec before = first ? vec_splat(-FLT_MAX) : vec_load(highest), now = before, sum = vec_splat(0);
    for (int64_t key = 0; key < keys; key++)
        now = vec_max(now, vec_load(scores + key * TILE_COLUMNS));
    for (int64_t key = 0; key < keys; key++) {
        vec weight = vec_exp(vec_load(scores + key * TILE_COLUMNS) - now);
        vec_store(scores + key * TILE_COLUMNS, weight);
        sum += weight;
    }
    if (!first) {
        vec shrink = vec_exp(before - now);
        float *result = work->scratch + work->at.results + query * work->size + lane;
        for (int64_t channel = 0; channel < work->size; channel++, result += TILE_COLUMNS)
            vec_store(result, vec_load(result) * shrink);
        sum = vec_fma(vec_load(total), shrink, sum);
    }
    vec_store(highest, now);
    vec_store(total, sum);
}

static void add_values(const head_work *work, int64_t query, int64_t keys)
{
    tile_product product = {.depth = keys,
                            .a_stride = work->at.value_stride,
                            .b = work->scratch + work->at.scores,
                            .accumulate = work->first_key > 0};
    for (int64_t channel = 0; channel < work->size; channel += TILE_ROWS) {
        product.rows = gw_min(TILE_ROWS, work->size - channel);
        product.a = work->scratch + work->at.values + channel;
        product.c = work->scratch + work->at.results + query * work->size + channel * TILE_COLUMNS;
        multiply_transposed(&product);
    }
}

static void attend_tile(const head_work *work, int64_t query)
{
    int64_t keys = work->keys;
    if (work->attention->causal)
        keys = gw_min(keys, work->first_query + query + TILE_COLUMNS - work->first_key);
    if (keys <= 0)
        return;
    score_keys(work, query, keys);
    if (work->attention->relative.values)
        add_bias(work, query, keys);
    if (work->attention->causal)
        hide_later_keys(work, query, keys);
    update_softmax(work, query, 0, keys);
    update_softmax(work, query, LANES, keys);
    add_values(work, query, keys);
}

static void store_results(const head_work *work)
{
    for (int64_t query = 0; query < work->queries; query++) {
        int64_t lane = query % TILE_COLUMNS;
        const float *result = work->scratch + work->at.results + (query - lane) * work->size + lane;
        float *out = head_row(work, work->attention->out, work->first_query + query);
        float share = 1 / work->scratch[work->at.total + query];
        for (int64_t channel = 0; channel < work->size; channel++)
            out[channel] = result[channel * TILE_COLUMNS] * share;
    }
}

/* Numbers the blocks of queries without a table. A sequence has a slot for each of its blocks, and at most one over. */
static int64_t first_slot(const gw_attention_problem *attention, int64_t sequence)
{
    return attention->queries.offsets[sequence] / GW_QUERY_BLOCK + sequence;
}

static int64_t sequence_of_slot(const gw_attention_problem *attention, int64_t slot)
{
    int64_t low = 0, high = attention->sequences;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (first_slot(attention, middle) <= slot)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static void attend_block(const gw_call *call, int64_t item, float *scratch)
{
    const gw_attention_problem *attention = &call->problem.attention;
    int64_t slot = first_slot(attention, 0) + item / attention->heads, sequence = sequence_of_slot(attention, slot);
    head_work work = {.attention = attention,
                      .first_token = attention->queries.offsets[sequence],
                      .head = item % attention->heads,
                      .size = attention->head_size,
                      .first_query = (slot - first_slot(attention, sequence)) * GW_QUERY_BLOCK,
                      .scratch = scratch,
                      .at = gw_attention_scratch_layout(attention->head_size)};
    int64_t length = attention->queries.offsets[sequence + 1] - work.first_token;
    work.queries = gw_min(GW_QUERY_BLOCK, length - work.first_query);
    if (work.queries <= 0)
        return;

    load_queries(&work);
    int64_t end_key = attention->causal ? work.first_query + work.queries : length;
    for (; work.first_key < end_key; work.first_key += GW_KEY_BLOCK) {
        work.keys = gw_min(GW_KEY_BLOCK, end_key - work.first_key);
        load_keys_and_values(&work);
        for (int64_t query = 0; query < work.queries; query += TILE_COLUMNS)
            attend_tile(&work, query);
    }
    store_results(&work);
}

static void run_attention(const gw_stream *stream, const gw_call *call)
{
    const gw_attention_problem *attention = &call->problem.attention;
    int64_t slots = first_slot(attention, attention->sequences) - first_slot(attention, 0);
    int64_t scratch_floats = gw_attention_scratch_layout(attention->head_size).end;
    gw_run_items(stream, call, (gw_items){attend_block, slots * attention->heads, scratch_floats, scratch_floats});
}
