/* Online softmax that seldom looks for a maximum. wgmma.cuh says where a lane's scores lie.
 *
 * Any number near a row's highest score serves as its peak. So a step takes its exponentials against the peak that it
 * has, and only if their sum shows that they may overflow 16 bits does it raise the peak and take them again. Most
 * steps thus skip the maximum, its shuffles and the rescaling of the output. A row's bits depend on that row alone. */
#pragma once

#include "cuda/numbers.cuh"

/* ADJUSTED scores are final, and may be as low as a float goes. Others are products that still need their scale. */
template <typename T, bool ADJUSTED>
struct lazy_softmax {
    /* A peak rises for a weight above 2^15. A lane's sum in a step is watched for a little less. */
    static constexpr float HEADROOM = ADJUSTED ? 15 / LOG2_E : 15, WATCHED_SUM = 32000;
    /* Past this, a peak's own rounding would show in the weights. */
    static constexpr float FARTHEST_PEAK = 1024;

    float peak[2]; /* ADJUSTED: a score. Otherwise scaled, in base 2 */
    float sum[2];  /* of this lane's columns alone */
    bool settled;  /* all of the warp's rows have peaks that the next step can try */

    __device__ __forceinline__ void clear()
    {
        peak[0] = peak[1] = -INFINITY;
        sum[0] = sum[1] = 0;
    }

    __device__ __forceinline__ float highest(int row) const
    {
        return ADJUSTED ? peak[row] : peak[row] * (1 / LOG2_E);
    }

    __device__ __forceinline__ bool is_near(int row) const
    {
        return fabsf(peak[row]) < FARTHEST_PEAK;
    }

    /* Raises the peaks that need it. Gives the factor by which a row's past shrinks, and what lowers its exponents. */
    template <int COUNT>
    __device__ __forceinline__ void raise(float (&scores)[COUNT], float to_base_2, bool exact, float (&shrink)[2],
                                          float (&lowering)[2])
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
            const float top = lanes_max<4>(fmaxf(even, odd)) * (ADJUSTED ? 1 : to_base_2);
            const bool rises = top > peak[r] + (exact || !is_near(r) ? 0 : HEADROOM);
            shrink[r] = rises ? fast_exp2((peak[r] - top) * (ADJUSTED ? LOG2_E : 1)) : 1;
            peak[r] = rises ? top : peak[r];
            lowering[r] = peak[r] == -INFINITY ? 0 : peak[r];
        }
        const bool all_near = __all_sync(ALL_LANES, is_near(0) && is_near(1));
        settled = all_near && !exact;
        if constexpr (ADJUSTED) {
            if (!all_near) {
#pragma unroll
                for (int v = 0; v < COUNT; v++)
                    scores[v] -= is_near(v / 2 % 2) ? 0 : lowering[v / 2 % 2];
            }
#pragma unroll
            for (int r = 0; r < 2; r++)
                lowering[r] = is_near(r) ? peak[r] * LOG2_E : 0;
        }
    }

    template <int COUNT>
    static __device__ __forceinline__ void exponentiate(const float (&scores)[COUNT], float to_base_2,
                                                        const float (&lowering)[2], uint32_t *weights,
                                                        float (&added)[2])
    {
#pragma unroll
        for (int v = 0; v < COUNT; v += 2) {
            const int r = v / 2 % 2;
            const float pair[] = {fast_exp2(fmaf(scores[v], to_base_2, -lowering[r])),
                                  fast_exp2(fmaf(scores[v + 1], to_base_2, -lowering[r]))};
            added[r] = (v < 4 ? pair[0] : added[r] + pair[0]) + pair[1];
            weights[v / 2] = pack<T>(pair[0], pair[1]);
        }
    }

    /* A row's first step. An `exact` peak is always the highest score itself. */
    template <int COUNT>
    __device__ __forceinline__ void start(float (&scores)[COUNT], float to_base_2, bool exact, uint32_t *weights)
    {
        float shrink[2], lowering[2];
        clear();
        raise(scores, to_base_2, exact, shrink, lowering);
        exponentiate(scores, to_base_2, lowering, weights, sum);
    }

    /* A later step, which may shrink the output. */
    template <int COUNT, int OUTPUTS>
    __device__ __forceinline__ void weigh(float (&scores)[COUNT], float to_base_2, bool exact, uint32_t *weights,
                                          float (&out)[OUTPUTS])
    {
        float lowering[] = {peak[0] * (ADJUSTED ? LOG2_E : 1), peak[1] * (ADJUSTED ? LOG2_E : 1)};
        float added[2];
        if (__builtin_expect(settled, 1))
            exponentiate(scores, to_base_2, lowering, weights, added);
        if (__builtin_expect(!settled || __any_sync(ALL_LANES, fmaxf(added[0], added[1]) > WATCHED_SUM), 0)) {
            float shrink[2];
            raise(scores, to_base_2, exact, shrink, lowering);
            exponentiate(scores, to_base_2, lowering, weights, added);
#pragma unroll
            for (int v = 0; v < OUTPUTS; v++)
                out[v] *= shrink[v / 2 % 2];
            sum[0] *= shrink[0];
            sum[1] *= shrink[1];
        }
        sum[0] = __fadd_rn(sum[0], added[0]);
        sum[1] = __fadd_rn(sum[1], added[1]);
    }
};
