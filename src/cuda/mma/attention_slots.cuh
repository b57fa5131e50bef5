/* Which tile of queries each of a launch's gw_query_slots() takes. A sequence's last tile comes first. */
#pragma once

#include "cuda/launch.cuh"

struct numbered_tile {
    int sequence, number;
};

/* A lane counts a sequence's tiles. That takes one load's time, and leaves the idle slots at the end of the grid. */
template <int QUERIES>
__device__ __forceinline__ numbered_tile count_to_slot(const gw_attention_problem &p, int slot)
{
    const int lane = lane_index(), sequences = static_cast<int>(p.sequences);
    const int tiles = lane < sequences ? (gw_extent_of(&p.queries, lane).length + QUERIES - 1) / QUERIES : 0;
    int through = tiles;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane >= distance ? before : 0;
    }
    const int owner = min(__popc(__ballot_sync(ALL_LANES, through <= slot)), sequences - 1);
    return {owner, __shfl_sync(ALL_LANES, slot - through + tiles, owner)};
}

/* By a whole warp. `tiles_each` is those of a padded sequence. */
template <int QUERIES>
__device__ __forceinline__ gw_query_tile tile_in_slot(const gw_attention_problem &p, uint32_t slot, uint32_t tiles_each)
{
    numbered_tile found = {static_cast<int>(slot / tiles_each), static_cast<int>(slot % tiles_each)};
    if (p.queries.offsets && p.sequences <= WARP) {
        found = count_to_slot<QUERIES>(p, static_cast<int>(slot));
    } else if (p.queries.offsets) {
        found.sequence = static_cast<int>(gw_find_packed(p.queries.offsets, p.sequences, slot, QUERIES, 1));
        found.number =
            static_cast<int>(slot) - gw_extent_of(&p.queries, found.sequence).start / QUERIES - found.sequence;
    }
    const gw_sequence sequence = gw_sequence_of(&p, found.sequence);
    const int tiles = (sequence.queries.length + QUERIES - 1) / QUERIES;
    if (found.number < 0 || found.number >= tiles)
        return {sequence, {0, 0}};
    const int first = (tiles - 1 - found.number) * QUERIES;
    return {sequence, {first, min(first + QUERIES, sequence.queries.length)}};
}
