/* The arguments of attention. problem.h has the conventions. */
#pragma once

#include "base/tensor.h"

/* [tokens, heads, head size] with contiguous channels. */
typedef struct gw_heads {
    void *data;
    int64_t token_stride, head_stride;
} gw_heads;

/* What a head adds to a score, by the key's position less the query's. Distances past the reach count as the reach. */
typedef struct gw_relative_bias {
    const float *values; /* [heads, 2 reach + 1], a constant; NULL: absent */
    int32_t reach;
} gw_relative_bias;

GW_INLINE float gw_relative_bias_at(gw_relative_bias bias, int64_t head, int64_t distance)
{
    return bias.values[head * (2 * bias.reach + 1) + bias.reach + gw_max(-bias.reach, gw_min(distance, bias.reach))];
}

/* out = softmax(scale q k^T + bias) v for each head of each packed sequence. Sequence b owns rows offsets[b] to
 * offsets[b + 1] - 1, and may own none. No result depends on another sequence's rows, or on those after the last. */
typedef struct gw_attention_problem {
    int64_t sequences, tokens;
    const int32_t *offsets; /* [sequences + 1] */
    bool constant_offsets;  /* no kernel that may still be running writes them, so they may be read early */
    int32_t heads, head_size;
    gw_dtype dtype;
    gw_heads q, k, v, out;
    float scale;
    bool causal; /* query i sees the keys up to i */
    gw_relative_bias bias;
} gw_attention_problem;
