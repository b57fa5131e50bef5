/* What the Hopper GEMMs share besides their products: activations, row statistics and the next kernel's weights. */
#pragma once

#include "cuda/numbers.cuh"
#include "cuda/sm90/tma.cuh"
#include "problem/activation.h"

/* For 16-bit results every activation takes one of two cheap forms, so a kernel holds only two copies of the code. */
struct activation_curve {
    enum { NONE, TAIL, LOGISTIC } form;
    /* TAIL:     max(x, 0) - |x| 2^p(|x|), for the polynomial p with these coefficients, lowest first
     * LOGISTIC: (c0 x + c1) / (1 + 2^(c2 x)) + c3 */
    float c[6];
};

/* The polynomials are minimax fits; the GELUs are within 6e-7 (erf) and 6e-6 (tanh) of the true ones everywhere. */
inline activation_curve curve_of(gw_activation activation)
{
    switch (activation) {
    case GW_GELU:
        return {activation_curve::TAIL, {-1.00000326F, -1.15101825F, -0.459525908F, -0.0522212941F, 0.00722982047F, -0.000492538318F}};
    case GW_GELU_TANH:
        return {activation_curve::TAIL, {-1.00003106F, -1.15039917F, -0.461259602F, -0.050770909F, 0.00995172353F, -0.00213908465F}};
    case GW_RELU:
        return {activation_curve::TAIL, {-INFINITY}};
    case GW_SILU:
        return {activation_curve::LOGISTIC, {1, 0, -LOG2_E, 0}};
    case GW_SIGMOID:
        return {activation_curve::LOGISTIC, {0, 1, -LOG2_E, 0}};
    case GW_TANH:
        return {activation_curve::LOGISTIC, {0, 2, -2 * LOG2_E, -1}};
    default:
        return {activation_curve::NONE, {}};
    }
}

template <int COUNT>
__device__ __forceinline__ void activate_by_tail(const activation_curve &curve, float (&values)[COUNT])
{
    const float *c = curve.c;
#pragma unroll
    for (float &x : values) {
        float size = fabsf(x);
        float exponent = ((((c[5] * size + c[4]) * size + c[3]) * size + c[2]) * size + c[1]) * size + c[0];
        x = fmaxf(x, 0) - size * fast_exp2(exponent);
    }
}

template <int COUNT>
__device__ __forceinline__ void activate(const activation_curve &curve, float (&values)[COUNT])
{
    const float *c = curve.c;
    if (curve.form == activation_curve::TAIL) {
        activate_by_tail(curve, values);
    } else if (curve.form == activation_curve::LOGISTIC) {
#pragma unroll
        for (float &x : values)
            x = (c[0] * x + c[1]) * fast_reciprocal(1 + fast_exp2(c[2] * x)) + c[3];
    }
}

/* What a row's epilogue takes from the folded norms. Without them it changes nothing. */
struct alignas(16) row_statistics {
    float x_scale, residual_scale, residual_offset;
};

/* The mean and 1 / standard deviation of a row. */
__device__ __forceinline__ float2 read_moments(const gw_row_moments &moments, int rows, int row, float per_column)
{
    /* Loads go out together, since their latency is on the path of every small GEMM. */
    constexpr int TOGETHER = 12;
    const float2 *sums = reinterpret_cast<const float2 *>(moments.sums) + row;
    float2 total = {0, 0};
#pragma unroll 1
    for (int first = 0; first < moments.parts; first += TOGETHER) {
        float2 parts[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; i++, sums += rows)
            parts[i] = first + i < moments.parts ? __ldcg(sums) : float2{0, 0};
#pragma unroll
        for (float2 part : parts)
            total = {total.x + part.x, total.y + part.y};
    }
    float mean = total.x * per_column;
    return {mean, rsqrtf(fmaxf(total.y * per_column - mean * mean, 0) + moments.epsilon)};
}

__device__ __forceinline__ row_statistics statistics_of_row(const gw_gemm_problem &gemm, int row)
{
    row_statistics statistics = {1, 1, 0};
    if (row >= gemm.m)
        return statistics;
    if (gemm.x_moments.sums)
        statistics.x_scale = read_moments(gemm.x_moments, static_cast<int>(gemm.m), row, fast_reciprocal(static_cast<float>(static_cast<int>(gemm.k)))).y;
    if (gemm.residual_moments.sums) {
        float2 norm = read_moments(gemm.residual_moments, static_cast<int>(gemm.m), row, fast_reciprocal(static_cast<float>(static_cast<int>(gemm.n))));
        statistics.residual_scale = norm.y;
        statistics.residual_offset = -norm.x * norm.y;
    }
    return statistics;
}

/* A column's bias and residual gain, or values that change nothing. */
__device__ __forceinline__ float2 constants_of_column(const gw_gemm_problem &gemm, int column)
{
    bool inside = column < gemm.n;
    return {inside && gemm.bias ? gemm.bias[column] : 0.0F,
            inside && gemm.residual_moments.sums ? gemm.residual_gain[column] : 1.0F};
}

/* The part of the upcoming weights that each block brings to L2. */
struct upcoming_share {
    const char *data;
    int total_bytes, block_bytes;
};

inline upcoming_share share_upcoming(const gw_gemm_problem &gemm, int64_t blocks)
{
    /* More than this would push this kernel's own operands out. */
    constexpr int64_t MOST_BYTES = 12 << 20;
    bool usable = gemm.upcoming && reinterpret_cast<uintptr_t>(gemm.upcoming) % 16 == 0;
    int64_t bytes = usable ? gw_min(static_cast<int64_t>(gemm.upcoming_bytes), MOST_BYTES) / 16 * 16 : 0;
    if (KNOB(1)) bytes = 0;
    return {static_cast<const char *>(gemm.upcoming), static_cast<int>(bytes),
            static_cast<int>(gw_round_up(gw_ceil_div(bytes, blocks), 128))};
}

__device__ __forceinline__ void prefetch_upcoming(const upcoming_share &share, int64_t block)
{
    int64_t start = block * share.block_bytes;
    if (start < share.total_bytes)
        prefetch_to_l2(share.data + start, min(share.block_bytes, share.total_bytes - static_cast<int>(start)));
}
