/* A decoder's attention in FP32: one pass over the keys, the softmax, and one over the values.
 *
 * The time is that of reading them, so each pass takes LANES keys at a time, and serves a tile of beams from the cache
 * while the next keys arrive. Channels lie across the lanes. A beam's scratch holds its result, then its scores. */
#pragma once

#include "cpu/beam_keys.h"
#include "cpu/vector/functions.h"

#include <math.h>

/* Lane i of the result is the sum of the lanes of parts[i]. */
static inline vec sum_each(vec parts[LANES])
{
#pragma GCC unroll 4
    for (size_t count = LANES / 2; count > 0; count /= 2)
#pragma GCC unroll 8
        for (size_t i = 0; i < count; i++)
            parts[i] = vec_add_pairs(parts[2 * i], parts[2 * i + 1]);
    return parts[0];
}

/* The last entry stands for those past the end. A head's rows lie too far apart for the processor to fetch ahead. */
static inline void find_entries(const gw_beam_site *at, int64_t row, bool values, int64_t first, const float **entries)
{
    enum { AHEAD = 16, LINE_FLOATS = 16 };
    for (int64_t i = 0; i < LANES; i++) {
        entries[i] = gw_beam_entry(at, row, values, gw_min(first + i, at->keys - 1));
        const float *later = gw_beam_entry(at, row, values, gw_min(first + i + AHEAD, at->keys - 1));
        for (int64_t channel = 0; channel < at->attention->head_size; channel += LINE_FLOATS)
            __builtin_prefetch(later + channel, 0, 2);
    }
}

static inline vec score_entries(const float *query, const float *const *keys, int64_t size)
{
    vec sums[LANES] = {0};
    for (int64_t channel = 0; channel < size; channel += LANES) {
        const vec q = vec_load(query + channel);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            sums[i] = vec_fma(q, vec_load(keys[i] + channel), sums[i]);
    }
    return sum_each(sums);
}

static inline void add_entries(float *result, const float *weights, const float *const *values, int64_t size)
{
    vec spread[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        spread[i] = vec_splat(weights[i]);
    for (int64_t channel = 0; channel < size; channel += LANES) {
        vec sum = vec_load(result + channel);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            sum = vec_fma(spread[i], vec_load(values[i] + channel), sum);
        vec_store(result + channel, sum);
    }
}

/* Turns scores into weights, with zeros up to a whole vector. */
static void weigh_scores(const gw_beam_site *at, float *scores)
{
    const int64_t padded = gw_round_up(at->keys, LANES);
    for (int64_t j = 0; at->attention->bias.values && j < at->keys; j++)
        scores[j] += gw_relative_bias_at(at->attention->bias, at->head, j - (at->keys - 1));
    for (int64_t j = at->keys; j < padded; j++)
        scores[j] = -INFINITY;
    vec maxima = vec_splat(-INFINITY), sums = vec_splat(0);
    float highest = -INFINITY, total = 0;
    for (int64_t j = 0; j < padded; j += LANES)
        maxima = vec_max(maxima, vec_load(scores + j));
    for (int lane = 0; lane < LANES; lane++)
        highest = maxima[lane] > highest ? maxima[lane] : highest;
    for (int64_t j = 0; j < padded; j += LANES) {
        const vec weights = vec_exp(vec_load(scores + j) - highest);
        vec_store(scores + j, weights);
        sums += weights;
    }
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    for (int64_t j = 0; j < padded; j += LANES)
        vec_store(scores + j, vec_load(scores + j) * (1 / total));
}

static inline __attribute__((always_inline)) void pass_over(const gw_beam_site *at, bool values, int64_t first_row,
                                                            int64_t beams, float *scratch)
{
    const gw_beam_attention_problem *attention = at->attention;
    const int64_t size = attention->head_size, stride = gw_beam_scratch_stride(attention);
    const float *entries[LANES];
    for (int64_t first = 0; first < at->keys; first += LANES) {
        for (int64_t beam = 0; beam < beams; beam++) {
            float *result = scratch + beam * stride, *scores = result + size + first;
            if (beam == 0 || gw_min(first + LANES, at->keys) > at->shared)
                find_entries(at, first_row + beam, values, first, entries);
            if (values)
                add_entries(result, scores, entries, size);
            else
                vec_store(scores, attention->scale *
                                      score_entries(gw_beam_head(at, &attention->q, first_row + beam), entries, size));
        }
    }
}

static void attend_beams(const gw_call *call, int64_t item, float *scratch)
{
    const gw_beam_attention_problem *attention = &call->problem.beam_attention;
    const int64_t stride = gw_beam_scratch_stride(attention);
    const size_t head_bytes = (size_t)attention->head_size * sizeof(float);
    gw_beam_site at;
    if (!gw_find_beam_site(call, item, &at))
        return;
    for (int64_t first = 0; first < attention->beams; first += GW_CPU_BEAM_TILE) {
        const int64_t row = at.input * attention->beams + first,
                      beams = gw_min(GW_CPU_BEAM_TILE, attention->beams - first);
        pass_over(&at, false, row, beams, scratch);
        for (int64_t beam = 0; beam < beams; beam++) {
            memset(scratch + beam * stride, 0, head_bytes);
            weigh_scores(&at, scratch + beam * stride + attention->head_size);
        }
        pass_over(&at, true, row, beams, scratch);
        for (int64_t beam = 0; beam < beams; beam++) {
            memcpy(gw_beam_head(&at, &attention->out, row + beam), scratch + beam * stride, head_bytes);
            gw_append_newest(&at, row + beam);
        }
    }
}
