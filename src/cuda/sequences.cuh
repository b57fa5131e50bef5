/* Dividing packed sequences into tiles of queries, with lengths that only the device knows.
 *
 * A launch has a slot for every tile that its capacity could need; each finds its tile here, or that it has none. */
#pragma once

#include "cuda/launch.cuh"

struct query_tile {
    int start, length; /* of the sequence */
    int first_query;   /* within it; not below `length` for a slot with no tile */
};

inline int64_t query_slots(const gw_attention_problem &attention, int tile)
{
    return attention.queries.rows / tile + attention.sequences;
}

/* Exact numbering leaves the idle slots at the end of the grid, where they cost nothing. */
template <int TILE>
__device__ __forceinline__ query_tile count_to_tile(const int32_t *offsets, int sequences, int slot)
{
    const int lane = lane_index();
    for (int first = 0; first < sequences; first += WARP) {
        int start = __ldcg(offsets + min(first + lane, sequences));
        int length = max(0, __ldcg(offsets + min(first + lane + 1, sequences)) - start);
        int tiles = (length + TILE - 1) / TILE;
        int through = tiles;
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            int before = __shfl_up_sync(ALL_LANES, through, distance);
            through += lane >= distance ? before : 0;
        }
        int owner = __ffs(static_cast<int>(__ballot_sync(ALL_LANES, slot < through))) - 1;
        if (owner >= 0)
            return {__shfl_sync(ALL_LANES, start, owner), __shfl_sync(ALL_LANES, length, owner),
                    __shfl_sync(ALL_LANES, (slot - through + tiles) * TILE, owner)};
        slot -= __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    return {};
}

/* Sequence b's slots begin at offsets[b] / TILE + b. That may waste one a sequence, but it can be searched. */
template <int TILE>
__device__ __forceinline__ query_tile search_for_tile(const int32_t *offsets, int sequences, int slot)
{
    int found = 0;
    for (int span = sequences; span > 1;) {
        span = (span + WARP - 1) / WARP;
        int probe = found + lane_index() * span;
        bool reached = probe < sequences && __ldcg(offsets + probe) / TILE + probe <= slot;
        found += max(0, __popc(__ballot_sync(ALL_LANES, reached)) - 1) * span;
    }
    int start = __ldcg(offsets + found);
    int tile = slot - start / TILE - found;
    return tile < 0 ? query_tile{} : query_tile{start, __ldcg(offsets + found + 1) - start, tile * TILE};
}

/* By a whole warp, after the wait for the previous kernel. A sequence that leaves the tensors gets no tile. */
template <int TILE>
__device__ __forceinline__ query_tile find_query_tile(const gw_attention_problem &attention, int slot)
{
    constexpr int MOST_SEQUENCES_TO_COUNT = 4 * WARP;
    int sequences = static_cast<int>(attention.sequences);
    query_tile tile = sequences <= MOST_SEQUENCES_TO_COUNT
                          ? count_to_tile<TILE>(attention.queries.offsets, sequences, slot)
                          : search_for_tile<TILE>(attention.queries.offsets, sequences, slot);
    bool is_inside = tile.start >= 0 && tile.length <= attention.queries.rows - tile.start;
    return {__shfl_sync(ALL_LANES, tile.start, 0), __shfl_sync(ALL_LANES, is_inside ? tile.length : 0, 0),
            __shfl_sync(ALL_LANES, tile.first_query, 0)};
}

template <typename T>
__device__ __forceinline__ T *head_at(const gw_heads &heads, int64_t token, int head)
{
    return static_cast<T *>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

/* For kernels whose blocks each take one head of one slot, heads first. */
inline gw_status attention_grid(const gw_attention_problem &attention, int tile, dim3 *grid, gw_error *err)
{
    int64_t blocks = query_slots(attention, tile) * attention.heads;
    if (blocks > INT32_MAX)
        return GW_FAIL(err, GW_UNSUPPORTED, "attention over %lld tiles does not fit one launch",
                       static_cast<long long>(blocks));
    *grid = dim3(blocks);
    return GW_OK;
}
