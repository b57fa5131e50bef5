/* What the GEMMs for all GPUs share: e4m3 operands, their scales, and a tactic's two ratios. */
#pragma once

#include "cuda/access.cuh"
#include "cuda/numbers.cuh"

/* Four e4m3 values as four of a 16-bit type, which holds each exactly. */
template <typename T>
__device__ __forceinline__ uint2 widen_four(uint32_t bytes)
{
    uint32_t pairs[2];
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(bytes));
#else
#pragma unroll
    for (int i = 0; i < 2; i++) {
        /* In fp16's fields a value is 2^8 too small. Only NaN's magnitude carries into the top bit of the exponent. */
        uint32_t spread = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
        uint32_t magnitude = spread >> 1 & 0x3F803F80U;
        uint32_t bits = (spread & 0x80008000U) | magnitude | ((magnitude + 0x00800080U) & 0x40004000U);
        __half2 pair = __hmul2(reinterpret_cast<__half2 &>(bits), __float2half2_rn(256));
        pairs[i] = reinterpret_cast<uint32_t &>(pair);
    }
#endif
    if constexpr (!std::is_same_v<T, f16>) {
#pragma unroll
        for (uint32_t &pair : pairs) {
            float2 values = unpack<f16>(pair);
            pair = pack<T>(values.x, values.y);
        }
    }
    return {pairs[0], pairs[1]};
}

/* An operand's scale for one of its `rows`, or for the last if this one is past them. */
__device__ __forceinline__ float scale_at(gw_scales scales, int row, int64_t rows)
{
    const float *from = scales.values + (scales.each_row ? min(row, static_cast<int>(rows) - 1) : 0);
    uint32_t bits = load_if(scales.values != nullptr, reinterpret_cast<const uint32_t *>(from));
    return scales.values ? __uint_as_float(bits) : 1.0F;
}

/* The part of a product's factor that is as constant as the weights. */
__device__ __forceinline__ float scale_of_column(const gw_gemm_problem &gemm, int column)
{
    return scale_at(gemm.w_scale, column, gemm.n) * (gemm.alpha.is_set ? gemm.alpha.value : 1.0F);
}

/* The slab whose load admits the next kernel, counted from 0; or -1 for none. */
inline int64_t admitting_slab(const gw_tactic &tactic, int64_t slabs)
{
    return tactic.overlap_ratio < 0 ? -1 : static_cast<int64_t>(static_cast<double>(slabs - 1) * tactic.overlap_ratio);
}

/* How much of some weights to pull into L2 before the wait. None, if an earlier kernel may be writing them. */
inline int64_t prefetched_of(const gw_call *call, int64_t amount)
{
    if (!call->problem.gemm.constant_weights || call->tactic.prefetch_ratio <= 0 || amount <= 0)
        return 0;
    return static_cast<int64_t>(ceil(static_cast<double>(amount) * call->tactic.prefetch_ratio));
}

/* Into L2, by one of `threads` that share the bytes. */
__device__ __forceinline__ void prefetch_lines(const void *from, int64_t bytes, int thread, int threads)
{
    constexpr int64_t LINE = 128;
#pragma unroll 1
    for (int64_t at = thread * LINE; at < bytes; at += threads * LINE)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char *>(from) + at));
}
