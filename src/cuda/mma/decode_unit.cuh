/* A block's share of the attention for few queries. attention_decode.cu has the overview. */
#pragma once

#include "cuda/attention_results.cuh"
#include "problem/decode_shapes.h"

struct decode_arguments {
    gw_attention_problem p;
    gw_decode_shape shape;
    gw_decode_layout layout;
    int parts, stages;
    int query_tiles; /* of each padded sequence */
    divisor by_tile_heads, by_parts;
    bool merges_in_cluster;
    bool adjusts_scores;
    bool has_no_lengths; /* nor offsets or diagonals, so the work is known before the wait */
    char *summaries;     /* [units, parts, rows], where a second kernel merges */
};

/* Row r is query r / tile_heads and head r % tile_heads of the tile. */
struct decode_unit {
    const decode_arguments &a;
    gw_sequence sequence;
    gw_range queries; /* empty for a unit that has nothing to do */
    int kv_head, first_head, heads;

    __device__ __forceinline__ decode_unit(const decode_arguments &arguments, uint32_t number) : a(arguments)
    {
        const gw_attention_problem &p = a.p;
        const uint32_t head_tiles = a.shape.head_tiles, group = p.heads / p.kv_heads;
        const uint32_t slot = number / (p.kv_heads * head_tiles), head_tile = number % (p.kv_heads * head_tiles);
        const int first_in_group = static_cast<int>(head_tile % head_tiles) * a.shape.tile_heads;
        kv_head = static_cast<int>(head_tile / head_tiles);
        first_head = kv_head * static_cast<int>(group) + first_in_group;
        heads = min(a.shape.tile_heads, static_cast<int>(group) - first_in_group);
        if (p.queries.offsets) {
            const gw_query_tile tile = gw_query_tile_of(&p, slot, a.shape.tile_queries);
            sequence = tile.sequence;
            queries = tile.queries;
        } else {
            sequence = gw_sequence_of(&p, slot / a.query_tiles);
            queries.first = static_cast<int>(slot % a.query_tiles) * a.shape.tile_queries;
            queries.end = min(queries.first + a.shape.tile_queries, sequence.queries.length);
        }
    }

    __device__ __forceinline__ bool is_idle() const
    {
        return queries.first >= queries.end;
    }

    struct row {
        int query, head;
        bool is_live;
    };

    __device__ __forceinline__ row row_at(int index) const
    {
        const int query = a.by_tile_heads.into(index), head = index - query * a.shape.tile_heads;
        return {queries.first + query, first_head + head, queries.first + query < queries.end && head < heads};
    }
};
