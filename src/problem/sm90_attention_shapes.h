/* The variants of Hopper's attention and the shared memory that they take: what kernel choice and kernels agree on. */
#pragma once

#include "problem/attention_traits.h"
#include "problem/dropout.h"
#include "problem/problem.h"

enum {
    GW_SM90_ATTENTION_HEADER_BYTES = 1024,
    GW_SM90_ATTENTION_GROUP_QUERIES = 64,
    GW_SM90_ATTENTION_MAX_STAGES = 8,
    GW_SM90_ATTENTION_SLAB = 64,      /* the channels that one copy brings */
    GW_SM90_ATTENTION_LEAST_PIECE = 8 /* the keys in one turn of the swizzle, which a page cannot divide */
};

/* What a variant has code for: each kind also has all that those before it have. Even code that never runs slows a
 * kernel, through the instruction cache or the registers. */
typedef enum gw_sm90_attention_kind {
    GW_BARE_ATTENTION,
    GW_PLAIN_ATTENTION,    /* pages, sinks, statistics and padding to clear */
    GW_ADJUSTED_ATTENTION, /* see gw_adjusts_scores() */
    GW_DROPPING_ATTENTION  /* too much for the registers of three warpgroups */
} gw_sm90_attention_kind;

/* X(channels of q and k, channels of v, warpgroups of 64 queries, keys a step, blocks a multiprocessor, kind).
 * Each list is a translation unit. Narrower heads are padded with zeros as they are loaded. */
/* clang-format off */
#define GW_SM90_ATTENTION_NARROW(X) \
    X(32, 32, 2, 128, 1, GW_PLAIN_ATTENTION) \
    X(48, 48, 3, 128, 1, GW_PLAIN_ATTENTION) \
    X(64, 64, 1, 32, 2, GW_BARE_ATTENTION) \
    X(64, 64, 1, 64, 3, GW_BARE_ATTENTION) \
    X(64, 64, 1, 128, 2, GW_BARE_ATTENTION) \
    X(64, 64, 1, 32, 2, GW_PLAIN_ATTENTION) \
    X(64, 64, 1, 64, 3, GW_PLAIN_ATTENTION) \
    X(64, 64, 1, 128, 2, GW_PLAIN_ATTENTION) \
    X(64, 64, 2, 128, 1, GW_PLAIN_ATTENTION) \
    X(64, 64, 3, 128, 1, GW_PLAIN_ATTENTION)
#define GW_SM90_ATTENTION_MEDIUM(X) \
    X(80, 80, 2, 128, 1, GW_PLAIN_ATTENTION) \
    X(96, 96, 2, 128, 1, GW_PLAIN_ATTENTION) \
    X(128, 128, 1, 128, 1, GW_PLAIN_ATTENTION) \
    X(128, 128, 2, 128, 1, GW_PLAIN_ATTENTION)
#define GW_SM90_ATTENTION_WIDE(X) \
    X(192, 128, 2, 128, 1, GW_PLAIN_ATTENTION) \
    X(192, 192, 1, 64, 1, GW_PLAIN_ATTENTION) \
    X(192, 192, 2, 96, 1, GW_PLAIN_ATTENTION) \
    X(256, 256, 2, 64, 1, GW_PLAIN_ATTENTION)
#define GW_SM90_ATTENTION_ADJUSTED(X) \
    X(64, 64, 1, 64, 2, GW_DROPPING_ATTENTION) \
    X(64, 64, 3, 128, 1, GW_ADJUSTED_ATTENTION) \
    X(128, 128, 2, 128, 1, GW_ADJUSTED_ATTENTION) \
    X(128, 128, 2, 128, 1, GW_DROPPING_ATTENTION) \
    X(256, 256, 2, 64, 1, GW_DROPPING_ATTENTION)
/* clang-format on */

typedef struct gw_sm90_attention_variant {
    int32_t head_size, value_size, groups, keys, resident;
    gw_sm90_attention_kind kind;
} gw_sm90_attention_variant;

#define GW_VARIANT(...) {__VA_ARGS__},
static const gw_sm90_attention_variant gw_sm90_attention_variants[] = {
    GW_SM90_ATTENTION_NARROW(GW_VARIANT) GW_SM90_ATTENTION_MEDIUM(GW_VARIANT) GW_SM90_ATTENTION_WIDE(GW_VARIANT)
        GW_SM90_ATTENTION_ADJUSTED(GW_VARIANT)};
#undef GW_VARIANT

static inline gw_sm90_attention_kind gw_sm90_attention_kind_of(const gw_attention_problem *p)
{
    if (gw_drops(p))
        return GW_DROPPING_ATTENTION;
    if (gw_adjusts_scores(p))
        return GW_ADJUSTED_ATTENTION;
    const bool has_extras =
        p->lookup.kind != GW_CONTIGUOUS || p->sinks || p->lse.data || p->max_logits || gw_has_padding_to_clear(p);
    return has_extras ? GW_PLAIN_ATTENTION : GW_BARE_ATTENTION;
}

/* Adjusting is too slow for scores that do not need it. */
static inline bool gw_sm90_attention_holds(const gw_sm90_attention_variant *variant, const gw_attention_problem *p)
{
    const gw_sm90_attention_kind needed = gw_sm90_attention_kind_of(p);
    return variant->head_size >= p->head_size && variant->value_size >= p->value_size && variant->kind >= needed &&
           (needed >= GW_ADJUSTED_ATTENTION || variant->kind < GW_ADJUSTED_ATTENTION);
}

/* The narrowest variant for the problem with this tactic's tile, or one with no groups. */
static inline gw_sm90_attention_variant gw_sm90_attention_variant_for(const gw_attention_problem *p, gw_tactic tactic)
{
    for (size_t i = 0; i < GW_COUNT(gw_sm90_attention_variants); i++) {
        const gw_sm90_attention_variant *variant = &gw_sm90_attention_variants[i];
        if (gw_sm90_attention_holds(variant, p) && variant->keys == tactic.tile_n &&
            variant->groups * GW_SM90_ATTENTION_GROUP_QUERIES == tactic.tile_m)
            return *variant;
    }
    const gw_sm90_attention_variant none = {0, 0, 0, 0, 0, GW_PLAIN_ATTENTION};
    return none;
}

/* If packed sequences were of one length. */
static inline int64_t gw_sm90_attention_tiles(const gw_attention_problem *p, int tile)
{
    const int64_t queries = p->queries.offsets ? gw_ceil_div(p->queries.rows, p->sequences) : p->queries.rows;
    return p->sequences * p->heads * gw_ceil_div(queries, tile);
}

/* A row of the bias or the mask in shared memory. It is copied in aligned units of 16 bytes, so it may take one more.
 */
GW_INLINE int gw_sm90_attention_table_pitch(int keys, int element_bytes)
{
    return keys * element_bytes + 16;
}

/* Offsets in shared memory. A stage holds one step's keys or its values. */
typedef struct gw_sm90_attention_layout {
    int32_t query_buffers;
    int32_t ring, bias, mask, end;
} gw_sm90_attention_layout;

/* The blocks that will share a multiprocessor. */
static inline int gw_sm90_attention_resident(const gw_device *device, const gw_attention_problem *p, gw_tactic tactic)
{
    const int64_t rounds = gw_ceil_div(gw_sm90_attention_tiles(p, tactic.tile_m), device->processors);
    return (int)gw_min(rounds, gw_sm90_attention_variant_for(p, tactic).resident);
}

/* The shared memory of each. The driver takes 1 KB a block. */
static inline int gw_sm90_attention_room(const gw_device *device, int resident)
{
    return (device->max_shared_bytes + 1024) / resident - 1024;
}

/* The next tile's queries get a buffer of their own if there is such a tile, and room. */
static inline gw_sm90_attention_layout gw_sm90_attention_layout_of(const gw_device *device,
                                                                   const gw_attention_problem *p, gw_tactic tactic)
{
    const gw_sm90_attention_variant variant = gw_sm90_attention_variant_for(p, tactic);
    const int row_bytes = (int)gw_ceil_div(variant.head_size, GW_SM90_ATTENTION_SLAB) * GW_SM90_ATTENTION_SLAB * 2;
    const int queries = tactic.tile_m * row_bytes;
    const int ring = tactic.stages * tactic.tile_n * row_bytes;
    const int bias =
        p->bias.data ? tactic.tile_m * gw_sm90_attention_table_pitch(tactic.tile_n, gw_dtype_size(p->bias_dtype)) : 0;
    const int mask = p->mask.data ? tactic.tile_m * gw_sm90_attention_table_pitch(tactic.tile_n, 1) : 0;
    const int resident = gw_sm90_attention_resident(device, p, tactic);
    const bool doubled =
        gw_sm90_attention_tiles(p, tactic.tile_m) > (int64_t)resident * device->processors &&
        GW_SM90_ATTENTION_HEADER_BYTES + 2 * queries + ring + bias + mask <= gw_sm90_attention_room(device, resident);
    gw_sm90_attention_layout layout;
    layout.query_buffers = doubled ? 2 : 1;
    layout.ring = GW_SM90_ATTENTION_HEADER_BYTES + layout.query_buffers * queries;
    layout.bias = layout.ring + ring;
    layout.mask = layout.bias + bias;
    layout.end = layout.mask + mask;
    return layout;
}

/* The keys that one copy brings: a step's, or what a step and a page have in common. */
static inline int gw_sm90_attention_piece(const gw_attention_problem *p, int keys)
{
    int other = p->lookup.kind == GW_PAGED && p->lookup.page_size < p->keys.rows ? p->lookup.page_size : 0;
    while (other != 0) {
        const int rest = keys % other;
        keys = other;
        other = rest;
    }
    return keys;
}

/* Whether blocks draw their tiles from a queue, which costs a launch: where tiles differ, and are many or long. */
static inline bool gw_sm90_attention_queues(const gw_device *device, const gw_attention_problem *p, int tile,
                                            int resident)
{
    const bool ragged =
        (p->queries.offsets || p->queries.lengths || p->keys.offsets || p->keys.lengths) && p->sequences > 1;
    const int64_t keys = p->keys.offsets ? p->keys.rows / p->sequences : p->keys.rows;
    const int64_t rounds = keys >= 2048 ? 1 : 4;
    return (ragged || p->causal || p->window_ahead || p->window_back) &&
           gw_sm90_attention_tiles(p, tile) > rounds * resident * device->processors;
}
