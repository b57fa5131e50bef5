/* What attention kernels write besides their queries' results. All of it comes after the wait for the previous one. */
#pragma once

#include "cuda/launch.cuh"

/* Floats order as their bits do if they are positive, and the other way if not. */
__device__ __forceinline__ void raise_max_logit(const gw_attention_problem &p, int head, float score)
{
    if (!p.max_logits || !(score > -INFINITY))
        return;
    if (__float_as_int(score) >= 0)
        atomicMax(reinterpret_cast<int *>(p.max_logits + head), __float_as_int(score));
    else
        atomicMin(reinterpret_cast<unsigned *>(p.max_logits + head), __float_as_uint(score));
}

__device__ __forceinline__ void clear_lse(const gw_attention_problem &p, int64_t batch, int row)
{
    for (int head = 0; head < p.heads; head++)
        static_cast<float *>(p.lse.data)[gw_head_index(&p.lse, batch, row, head)] = -INFINITY;
}

/* Every head of one row, by a whole warp. Piece is the widest type to which the heads are aligned. */
template <typename Piece>
__device__ __forceinline__ void clear_row(const gw_attention_problem &p, int64_t batch, int row)
{
    const int element = gw_dtype_size(p.dtype);
    const int pieces = p.value_size * element / static_cast<int>(sizeof(Piece));
    for (int head = lane_index() / pieces, piece = lane_index() % pieces; head < p.heads;) {
        char *first = static_cast<char *>(p.out.data) + gw_head_index(&p.out, batch, row, head) * element;
        reinterpret_cast<Piece *>(first)[piece] = Piece{};
        head += (piece + WARP) / pieces;
        piece = (piece + WARP) % pieces;
    }
}

/* Honours clears_padding. Any `warps` whole warps of a grid share the work, and this is number `warp` of them.
 * Neighbouring rows go to different warps, for padding comes in runs. */
__device__ __forceinline__ void clear_padding(const gw_attention_problem &p, int64_t warp, int64_t warps)
{
    if (!gw_has_padding_to_clear(&p))
        return;
    const int64_t strides = p.out.batch_stride | p.out.token_stride | p.out.head_stride | p.value_size;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(p.out.data) | strides * gw_dtype_size(p.dtype)) % 16 == 0;
    const int64_t rows = p.queries.offsets ? p.queries.rows : p.sequences * p.queries.rows;
    for (int64_t first = warp; first < rows; first += WARP * warps) {
        const int64_t number = first + lane_index() * warps;
        const int batch = p.queries.offsets ? 0 : static_cast<int>(number / p.queries.rows);
        const int row = static_cast<int>(number - batch * p.queries.rows);
        const bool is_padding = number < rows && gw_is_padding(&p, batch, row);
        if (is_padding && p.lse.data && !p.padded_lse_rows)
            clear_lse(p, batch, row);
        for (unsigned left = __ballot_sync(ALL_LANES, is_padding); left; left &= left - 1) {
            const int finder = __ffs(static_cast<int>(left)) - 1;
            const int its_batch = __shfl_sync(ALL_LANES, batch, finder);
            const int its_row = __shfl_sync(ALL_LANES, row, finder);
            if (is_aligned)
                clear_row<uint4>(p, its_batch, its_row);
            else
                clear_row<uint16_t>(p, its_batch, its_row);
        }
    }
    for (int64_t sequence = warp; p.padded_lse_rows && sequence < p.sequences; sequence += warps)
        for (int row = gw_extent_of(&p.queries, sequence).length + lane_index(); row < p.padded_lse_rows; row += WARP)
            clear_lse(p, sequence, row);
}
