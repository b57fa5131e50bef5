/* One warp's matrix product in 16 bits or TF32. Turing has only fp16. */
#pragma once

#include "cuda/numbers.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool IS_TURING = true;
#else
constexpr bool IS_TURING = false;
#endif

/* sums[16, 8] += a[16, 16] b[8, 16]^T. With g = lane / 4 and c = lane % 4, a lane holds
 *   a     rows g, g + 8, g, g + 8: in the first two words k = 2 c and 2 c + 1, in the others 8 more
 *   b     row g, with k as in a[0] and a[2]
 *   sums  columns 2 c and 2 c + 1 of rows g and g + 8
 * Any other order of k does as well, if a and b agree on it. In TF32 a word is one element, so k is half as long. */
template <typename T>
__device__ __forceinline__ void multiply_warp(float *sums, const uint32_t *a, const uint32_t *b)
{
#define GW_MMA(shape, type)                                                                                            \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                                        \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                         \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (IS_FP32<T>) {
        GW_MMA("m16n8k8", "tf32");
    } else if constexpr (std::is_same_v<T, bf16>) {
        GW_MMA("m16n8k16", "bf16");
    } else if constexpr (!IS_TURING) {
        GW_MMA("m16n8k16", "f16");
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++)
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
#undef GW_MMA
}

/* As load_fragment(), with each block transposed. */
__device__ __forceinline__ void load_transposed_fragment(uint32_t *four, uint32_t row_address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                 : "r"(row_address)
                 : "memory");
}
