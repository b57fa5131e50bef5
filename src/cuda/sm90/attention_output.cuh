/* What an attention warp writes: its rows of the output, and their statistics. */
#pragma once

#include "cuda/attention_results.cuh"
#include "cuda/numbers.cuh"
#include "cuda/sm90/attention_block.cuh"

/* Writes the statistics of the lane's two rows, of which `row` of the tile is the first, and gives their outputs'
 * factors. */
template <bool IS_BARE, typename Softmax>
__device__ __forceinline__ void end_rows(const gw_attention_problem &p, const attention_tile &tile, int row,
                                         const Softmax &softmax, float (&shares)[2])
{
    const float totals[] = {lanes_sum<4>(softmax.sum[0]), lanes_sum<4>(softmax.sum[1])};
    if (IS_BARE || (!p.lse.data && !p.sinks && !p.max_logits)) {
#pragma unroll
        for (int r = 0; r < 2; r++)
            shares[r] = totals[r] == 0 ? 0 : fast_reciprocal(totals[r]);
        return;
    }
    const int query = tile.first_query + row, r = lane_index() % 2;
    const float highest = r == 0 ? softmax.highest(0) : softmax.highest(1);
    const gw_softmax_end end = gw_end_softmax(&p, tile.head, highest, r == 0 ? totals[0] : totals[1]);
    shares[0] = __shfl_sync(ALL_LANES, end.share, 0, 2);
    shares[1] = __shfl_sync(ALL_LANES, end.share, 1, 2);
    const bool real = query + 8 * r < tile.sequence.queries.length;
    const int64_t index = gw_lse_index(&p, &tile.sequence, query + 8 * r, tile.head);
    if (real && index >= 0 && lane_index() % 4 < 2)
        static_cast<float *>(p.lse.data)[index] = end.lse;
    if (p.max_logits) {
        const float warps_highest = lanes_max<WARP>(real ? highest : -INFINITY);
        if (lane_index() == 0)
            raise_max_logit(p, tile.head, warps_highest);
    }
}

/* Neighbouring lanes trade halves, so that a quad stores 32 bytes of a row at a time. */
template <typename T>
struct output_rows {
    char *upper, *lower;
    int upper_channels, lower_channels; /* from there to the row's end; none in a row that is no query */

    __device__ __forceinline__ output_rows(const gw_attention_problem &p, const attention_tile &tile, int row)
    {
        const int own_channel = lane_index() % 2 * 8 + lane_index() % 4 / 2 * 4;
        const int rows = tile.sequence.queries.length - tile.first_query;
        upper = tile.out + (row * p.out.token_stride + own_channel) * sizeof(T);
        lower = upper + 8 * p.out.token_stride * sizeof(T);
        upper_channels = row < rows ? p.value_size - own_channel : 0;
        lower_channels = row + 8 < rows ? p.value_size - own_channel : 0;
    }

    template <int COUNT>
    __device__ __forceinline__ void store(const float (&sums)[COUNT], const float (&shares)[2]) const
    {
        const bool odd = lane_index() % 2 != 0;
#pragma unroll
        for (int v = 0; v < COUNT; v += 8) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const uint32_t left = pack<T>(sums[v + 2 * r] * shares[r], sums[v + 2 * r + 1] * shares[r]);
                const uint32_t right = pack<T>(sums[v + 2 * r + 4] * shares[r], sums[v + 2 * r + 5] * shares[r]);
                const uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                asm volatile(GW_IF_WANTED(3, "st.global.v2.b32 [%0], {%1, %2}")::"l"((r == 0 ? upper : lower) + 4 * v),
                             "r"(odd ? traded : left), "r"(odd ? right : traded),
                             "r"(static_cast<int>(2 * v < (r == 0 ? upper_channels : lower_channels))));
            }
        }
    }
};
