/* Online softmax on scores as tensor cores leave them. Score v of a lane is in the lane's row v / 2 % 2 (the two are
 * 8 apart) and in column 8 (v / 4) + 2 (lane % 4) + v % 2. */
#pragma once

#include "cuda/numbers.cuh"

/* Keeps the first visible[r] columns of row r. */
template <int COUNT>
__device__ __forceinline__ void mask_scores(float (&scores)[COUNT], const int (&visible)[2])
{
    const int lanes_visible[] = {visible[0] - lane_index() % 4 * 2, visible[1] - lane_index() % 4 * 2};
#pragma unroll
    for (int v = 0; v < COUNT; v++)
        if (v / 4 * 8 + v % 2 >= lanes_visible[v / 2 % 2])
            scores[v] = -INFINITY;
}

/* `first_distance` is that from the lane's first row to column 0. The scores are not scaled yet, so neither is this. */
template <int COUNT>
__device__ __forceinline__ void add_relative_bias(float (&scores)[COUNT], const gw_attention_problem &attention,
                                                  int head, int first_distance)
{
    const int reach = attention.relative.reach;
    const float *centre = attention.relative.values + static_cast<int64_t>(head) * (2 * reach + 1) + reach;
    const float unscale = 1 / attention.scale;
    first_distance += lane_index() % 4 * 2;
#pragma unroll
    for (int v = 0; v < COUNT; v++)
        scores[v] +=
            unscale * __ldg(centre + max(-reach, min(first_distance + 8 * (v / 4 - v / 2 % 2) + v % 2, reach)));
}

/* Each row must see a key in its first block. */
struct online_softmax {
    float peak[2] = {-INFINITY, -INFINITY}; /* scaled, in base 2 */
    float sum[2] = {0, 0};                  /* of this lane's columns alone, until the end */

    /* Turns scores into weights, and gives the factor by which each row's earlier output must shrink. */
    template <int COUNT>
    __device__ __forceinline__ void weigh(float (&scores)[COUNT], float scale_log2, float (&shrink)[2])
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float even = scores[2 * r];
            float odd = scores[2 * r + 1];
#pragma unroll
            for (int v = 4 + 2 * r; v < COUNT; v += 4) {
                even = fmaxf(even, scores[v]);
                odd = fmaxf(odd, scores[v + 1]);
            }
            float raised = fmaxf(peak[r], lanes_max<4>(fmaxf(even, odd)) * scale_log2);
            shrink[r] = fast_exp2(peak[r] - raised);
            peak[r] = raised;
            sum[r] *= shrink[r];
        }
#pragma unroll
        for (int v = 0; v < COUNT; v++) {
            scores[v] = fast_exp2(fmaf(scores[v], scale_log2, -peak[v / 2 % 2]));
            sum[v / 2 % 2] += scores[v];
        }
    }

    /* Takes in a row's peak and whole sum over other keys. Returns the factors for our output and for theirs. */
    __device__ __forceinline__ float2 merge(int row, float their_peak, float their_sum)
    {
        float raised = fmaxf(peak[row], their_peak);
        float2 factors = {fast_exp2(peak[row] - raised), fast_exp2(their_peak - raised)};
        peak[row] = raised;
        sum[row] = sum[row] * factors.x + their_sum / 4 * factors.y;
        return factors;
    }

    __device__ __forceinline__ float normaliser(int row) const
    {
        return fast_reciprocal(lanes_sum<4>(sum[row]));
    }
};
