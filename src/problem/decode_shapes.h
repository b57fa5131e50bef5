/* How the attention for few queries divides its work and its memory: what kernel choice and kernels agree on.
 *
 * A tactic's tile_n counts the keys that a block's warps take in one turn, and its cluster the blocks that divide the
 * keys. */
#pragma once

#include "problem/problem.h"

enum {
    GW_DECODE_ROWS = 16, /* pairs of a query and a head that share one reading of their keys */
    GW_DECODE_MOST_WARPS = 8,
    GW_DECODE_MOST_STAGES = 4,
    GW_DECODE_LARGEST_CLUSTER = 8,
    GW_DECODE_HEADER_BYTES = 128
};

/* For heads padded to 64, 128 or 256 channels. */
#define GW_DECODE_WARP_KEYS(channels) ((channels) == 64 ? 32 : 16)
/* A row's weighted values, its highest score and its total weight. The padding spreads rows over the banks. */
#define GW_DECODE_SUMMARY_BYTES(channels) (((channels) + 8) * 4)

typedef struct gw_decode_shape {
    int channels;
    int tile_queries, tile_heads, rows; /* rows: the most that a block can have */
    int head_tiles;                     /* of each group of heads */
    int64_t units;                      /* tiles of queries and heads, in all */
} gw_decode_shape;

static inline gw_decode_shape gw_decode_shape_of(const gw_attention_problem *p)
{
    const int widest = (int)gw_max(p->head_size, p->value_size), group = p->heads / p->kv_heads;
    gw_decode_shape shape;
    shape.channels = widest <= 64 ? 64 : widest <= 128 ? 128 : 256;
    shape.tile_heads = (int)gw_min(group, GW_DECODE_ROWS);
    shape.tile_queries = (int)gw_min(GW_DECODE_ROWS / shape.tile_heads, gw_max(p->queries.rows, 1));
    shape.rows = shape.tile_queries * shape.tile_heads;
    shape.head_tiles = (int)gw_ceil_div(group, shape.tile_heads);
    shape.units = gw_query_slots(p, shape.tile_queries) * p->kv_heads * shape.head_tiles;
    return shape;
}

/* Otherwise the parts of the keys leave their summaries in the workspace, for a second kernel. */
static inline bool gw_decode_merges_in_cluster(const gw_device *device, gw_tactic tactic)
{
    return device->sm == 90 && tactic.cluster > 1 && tactic.cluster <= GW_DECODE_LARGEST_CLUSTER;
}

typedef struct gw_decode_layout {
    int warps, warp_bytes, inbox_offset, bytes;
} gw_decode_layout;

static inline gw_decode_layout gw_decode_layout_of(const gw_device *device, gw_decode_shape shape, gw_tactic tactic)
{
    const int keys = GW_DECODE_WARP_KEYS(shape.channels), summary = GW_DECODE_SUMMARY_BYTES(shape.channels);
    const int inbox_rows =
        gw_decode_merges_in_cluster(device, tactic) ? (int)gw_round_up(shape.rows, tactic.cluster) : 0;
    gw_decode_layout layout;
    layout.warps = tactic.tile_n / keys;
    layout.warp_bytes =
        (int)gw_max(4LL * tactic.stages * keys * shape.channels, gw_round_up((int64_t)shape.rows * summary, 128));
    layout.inbox_offset = GW_DECODE_HEADER_BYTES + layout.warps * layout.warp_bytes;
    layout.bytes = layout.inbox_offset + inbox_rows * summary;
    return layout;
}
