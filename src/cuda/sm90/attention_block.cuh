/* What the loading warp and the warpgroups of an attention block share. attention_kernel.cuh has the overview. */
#pragma once

#include "cuda/sm90/tma.cuh"
#include "problem/sm90_attention_shapes.h"

/* Like `divisor`, but exact for any operand that is not negative. */
struct wide_divisor {
    uint32_t multiplier;
    int value;

    static wide_divisor of(int64_t value)
    {
        return {static_cast<uint32_t>(UINT32_MAX / value), static_cast<int>(value)};
    }

    __device__ __forceinline__ int into(int dividend) const
    {
        const int nearly = static_cast<int>(__umulhi(dividend, multiplier));
        return nearly + (dividend - nearly * value >= value ? 1 : 0);
    }
};

struct attention_arguments {
    CUtensorMap q_map, k_map, v_map;
    CUtensorMap blank_q_map, blank_kv_map; /* for boxes with nothing but zeros: see map_heads() */
    gw_attention_problem problem;
    gw_sm90_attention_layout layout;
    int stages;
    int slab_bytes; /* what a copy writes of each row: see slab_channels() */
    int bias_bytes;
    int piece;         /* the keys that one copy brings */
    unsigned tickets;  /* no fewer than the tiles */
    unsigned *queue;   /* the tickets drawn so far; NULL: blocks take them in turn */
    int section_heads; /* those whose keys and values stay in L2 together */
    wide_divisor heads, heads_sharing, tiles_each;
    float scale_log2;
    bool plans_early;  /* finding a tile reads only constants */
    bool one_round;    /* no block has a second tile, or padding to clear */
    bool exact_peaks;  /* see lazy_softmax */
    bool bias_aligned; /* every row starts on a multiple of 16 bytes */
};

using attention_kernel = void (*)(attention_arguments);

/* Each gives NULL for a variant that is not in its list. */
using attention_finder = attention_kernel(const gw_sm90_attention_variant &variant, gw_dtype dtype);
attention_finder narrow_attention, medium_attention, wide_attention, adjusted_attention;

constexpr int GROUP_QUERIES = GW_SM90_ATTENTION_GROUP_QUERIES;
constexpr int SLAB = GW_SM90_ATTENTION_SLAB;
constexpr int SLAB_ROW_BYTES = 2 * SLAB;

/* A second supplying warp, where there are registers for it. */
constexpr int supplying_warps(int resident)
{
    return resident < 3 ? 2 : 1;
}

/* Registers change hands only between whole warpgroups. A lone group has enough without. */
constexpr int attention_threads(int groups, int resident)
{
    return groups * GROUP + (groups > 1 ? GROUP : supplying_warps(resident) * WARP);
}

template <typename Element, int HEAD_SIZE, int VALUE_SIZE, int GROUP_COUNT, int KEY_COUNT, int RESIDENT_BLOCKS,
          gw_sm90_attention_kind KIND>
struct attention_shape {
    using T = Element;
    static constexpr int HEAD = HEAD_SIZE, VALUE = VALUE_SIZE, GROUPS = GROUP_COUNT, KEYS = KEY_COUNT;
    static constexpr int RESIDENT = RESIDENT_BLOCKS;
    static constexpr bool IS_BARE = KIND == GW_BARE_ATTENTION;
    static constexpr bool ADJUSTS = KIND >= GW_ADJUSTED_ATTENTION, DROPS = KIND == GW_DROPPING_ATTENTION;
    static constexpr int SUPPLIERS = supplying_warps(RESIDENT);
    static constexpr int QUERIES = GROUPS * GROUP_QUERIES;
    static constexpr int HEAD_SLABS = (HEAD + SLAB - 1) / SLAB, VALUE_SLABS = (VALUE + SLAB - 1) / SLAB;
    static constexpr int QUERY_BYTES = HEAD_SLABS * QUERIES * SLAB_ROW_BYTES;
    static constexpr int STAGE_BYTES = HEAD_SLABS * KEYS * SLAB_ROW_BYTES;
    static_assert(VALUE_SLABS <= HEAD_SLABS);
};

/* A warpgroup's part of a tile. Steps go down from the highest keys, and start on multiples of their size. */
struct alignas(16) group_plan {
    int steps_above, steps, steps_below; /* it sees nothing in those above and below its own */
    int key;                             /* where its first step starts */
    gw_range seen_by_all;
    int width; /* how far it sees into its first step */
    int rows;  /* its queries; 0 or less: none */
};

/* One head of a block's queries. */
struct alignas(16) attention_tile {
    gw_sequence sequence;
    int head, first_query;
    int top_key, steps;
    char *out;               /* the first query's row */
    const char *bias, *mask; /* and its key 0 */
    gw_dropout_stream stream;
    group_plan groups[3];
};

constexpr int NO_MORE_TILES = -1; /* in place of a group's steps */

/* Tile t is announced once the queries of tile t - 2 are spent, when a warp may still be storing that tile. */
constexpr int TILE_NOTES = 4;

struct attention_header {
    uint64_t queries_full[2], full[GW_SM90_ATTENTION_MAX_STAGES];
    uint64_t noted[2], queries_empty[2], empty[GW_SM90_ATTENTION_MAX_STAGES];
    attention_tile tiles[TILE_NOTES];
};

static_assert(sizeof(attention_header) <= GW_SM90_ATTENTION_HEADER_BYTES);

/* Until the block's barriers exist. Warps with no role leave without. */
template <typename Shape>
__device__ __forceinline__ void await_barriers()
{
    sync_threads(0, Shape::GROUPS * GROUP + Shape::SUPPLIERS * WARP);
}

/* A role's progress through the block's shared memory. Every role passes every buffer, in the same order. */
template <typename Shape>
struct attention_cursor {
    const attention_arguments &a;
    uint32_t shared;
    ring_position ring, query_ring;
    int note;

    __device__ __forceinline__ uint32_t full(int stage) const
    {
        return shared + offsetof(attention_header, full) + 8 * stage;
    }

    __device__ __forceinline__ uint32_t empty(int stage) const
    {
        return shared + offsetof(attention_header, empty) + 8 * stage;
    }

    __device__ __forceinline__ uint32_t stage_data(int stage) const
    {
        return shared + a.layout.ring + stage * Shape::STAGE_BYTES;
    }

    __device__ __forceinline__ uint32_t noted() const
    {
        return shared + offsetof(attention_header, noted) + 8 * query_ring.stage;
    }

    __device__ __forceinline__ uint32_t queries_full() const
    {
        return shared + offsetof(attention_header, queries_full) + 8 * query_ring.stage;
    }

    __device__ __forceinline__ uint32_t queries_empty() const
    {
        return shared + offsetof(attention_header, queries_empty) + 8 * query_ring.stage;
    }

    __device__ __forceinline__ uint32_t queries() const
    {
        return shared + GW_SM90_ATTENTION_HEADER_BYTES + query_ring.stage * Shape::QUERY_BYTES;
    }

    __device__ __forceinline__ attention_tile &tile() const
    {
        return shared_pointer<attention_header>(shared)->tiles[note];
    }

    __device__ __forceinline__ void next_tile()
    {
        advance(query_ring, a.layout.query_buffers);
        note = (note + 1) % TILE_NOTES;
    }
};
