/* Online softmax over TILES x 16 rows of scores, which are laid out as in warp_scores.cuh.
 *
 * A row's weights are 2^(factor (score - level)). Its level follows its highest score, but only once that has risen by
 * more than a slack, so most tiles of keys need no shuffle and leave the sums alone. */
#pragma once

#include "cuda/numbers.cuh"

/* FUSES saves an instruction a score, but would overflow on a bias of the type's lowest value. */
template <int TILES, bool FUSES>
struct warp_softmax {
    float levels[2 * TILES];
    float totals[2 * TILES] = {}; /* of this lane's keys alone */

    __device__ __forceinline__ warp_softmax()
    {
#pragma unroll
        for (float &level : levels)
            level = -INFINITY;
    }

    static __device__ __forceinline__ float weight_of(float score, float level, float factor)
    {
        level = level == -INFINITY ? 0 : level;
        return fast_exp2(FUSES ? fmaf(score, factor, -level * factor) : (score - level) * factor);
    }

    template <int SUMS>
    __device__ __forceinline__ void raise(int row, float highest, float (&sums)[SUMS], float factor, float slack)
    {
        const float before = levels[row];
        const bool rises = highest > before + slack;
        const float fall = FUSES ? __fmul_rn(before, factor) - __fmul_rn(highest, factor) : (before - highest) * factor;
        const float shrink = rises ? fast_exp2(fall) : 1;
        levels[row] = rises ? highest : before;
        totals[row] *= shrink;
#pragma unroll
        for (int v = 0; v < SUMS / 2; v++)
            sums[v / 2 * 4 + row % 2 * 2 + v % 2] *= shrink;
    }

    /* Turns scores into weights, and brings the sums so far to the same level. */
    template <int COUNT, int SUMS>
    __device__ __forceinline__ void weigh(float (&scores)[TILES][COUNT], float (&sums)[TILES][SUMS], float factor,
                                          float slack)
    {
        float highest[2 * TILES];
        bool any_rises = false;
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const float *own = scores[row / 2] + row % 2 * 2;
            highest[row] = fmaxf(own[0], own[1]);
#pragma unroll
            for (int v = 4; v < COUNT; v += 4)
                highest[row] = fmaxf(highest[row], fmaxf(own[v], own[v + 1]));
            any_rises |= highest[row] > levels[row] + slack;
        }
        if (__any_sync(ALL_LANES, any_rises)) {
#pragma unroll
            for (int row = 0; row < 2 * TILES; row++)
                raise(row, lanes_max<4>(highest[row]), sums[row / 2], factor, slack);
        }
#pragma unroll
        for (int v = 0; v < COUNT; v++) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const int row = 2 * tile + v / 2 % 2;
                scores[tile][v] = weight_of(scores[tile][v], levels[row], factor);
                totals[row] += scores[tile][v];
            }
        }
    }
};
