/* The arguments of a search's attention. problem.h has the conventions. */
#pragma once

#include "problem/attention.h"

/* The keys and values that each beam has computed itself, which follow those that it shares. A beam that continues
 * another moves none of them: it finds each in the row of the beam that computed it. */
typedef struct gw_beam_cache {
    const int32_t *lengths; /* [inputs]: all of a beam's keys, the shared ones and the newest too; NULL: no cache */
    const uint8_t *slots;   /* [rows, slots_stride]: by position, which of the input's beams holds each earlier key */
    int64_t slots_stride;
    int64_t capacity;      /* positions */
    gw_heads k, v;         /* their tokens are numbered by gw_cache_entry() */
    gw_heads new_k, new_v; /* [rows]: attended to, and appended */
} gw_beam_cache;

/* Attention with one query a row, in which row r is beam r % beams of input r / beams. An input's beams all see tokens
 * offsets[input] to offsets[input + 1] - 1 of k and v, its prompt or its source, and then their own cache. */
typedef struct gw_beam_attention_problem {
    int64_t inputs, beams, tokens;
    const int32_t *offsets; /* [inputs + 1] */
    int32_t shared_keys;    /* 0; or each input has this many from offsets[input] on, and offsets are in any order */
    const int32_t *done;    /* NULL, or [inputs]: nothing is read or written for an input that is done */
    bool settled_past; /* kernels that may still be running write only q, new_k and new_v, so the rest is read early */
    int32_t heads, head_size;
    gw_dtype dtype;
    gw_heads q, k, v, out;
    float scale;
    gw_relative_bias bias; /* only with a cache; the query's position is that of the newest key */
    gw_beam_cache cache;
} gw_beam_attention_problem;

/* The most beams that a GPU's block serves with one reading of their keys, and the most blocks that divide the keys. */
enum { GW_BEAM_TILE = 4, GW_MAX_KEY_PARTS = 16 };

/* An average, where the inputs differ. */
GW_INLINE int64_t gw_keys_an_input(const gw_beam_attention_problem *attention)
{
    return attention->shared_keys ? attention->shared_keys : gw_ceil_div(attention->tokens, attention->inputs);
}

/* `position` counts from the end of the shared keys. It is outermost, so a short search touches little memory. */
GW_INLINE int64_t gw_cache_entry(const gw_beam_attention_problem *attention, int64_t position, int64_t row)
{
    return position * attention->inputs * attention->beams + row;
}
