/* Control over when and how a kernel touches memory, where the compiler's own choice costs latency or registers.
 *
 * Conditions become predicates, since a branch would keep the neighbouring accesses from overlapping. */
#pragma once

#include "cuda/launch.cuh"

/* The value exists in a register at this point: its computation cannot sink below, nor its uses rise above. */
template <typename Value>
__device__ __forceinline__ void pin(Value &value)
{
    if constexpr (std::is_array_v<Value>) {
#pragma unroll
        for (auto &element : value)
            pin(element);
    } else if constexpr (std::is_same_v<Value, float>) {
        asm volatile("" : "+f"(value)::"memory");
    } else if constexpr (sizeof(Value) == 4) {
        asm volatile("" : "+r"(value)::"memory");
    } else {
        asm volatile("" : "+l"(value)::"memory");
    }
}

#define GW_IF_WANTED(operand, instruction) "{ .reg .pred p; setp.ne.b32 p, %" #operand ", 0; @p " instruction "; }"

/* Loads give zeros when they are not wanted. They read from L2, and stay on their side of the wait. */
__device__ __forceinline__ uint32_t load_if(bool wanted, const uint32_t *from)
{
    uint32_t value = 0;
    asm volatile(GW_IF_WANTED(2, "ld.global.cg.b32 %0, [%1]") : "+r"(value) : "l"(from), "r"(static_cast<int>(wanted)));
    return value;
}

__device__ __forceinline__ float2 load_if(bool wanted, const float2 *from)
{
    float2 value = {};
    asm volatile(GW_IF_WANTED(3, "ld.global.cg.v2.f32 {%0, %1}, [%2]")
                 : "+f"(value.x), "+f"(value.y)
                 : "l"(from), "r"(static_cast<int>(wanted)));
    return value;
}

__device__ __forceinline__ void store_if(bool wanted, uint32_t *to, uint32_t value)
{
    asm volatile(GW_IF_WANTED(2, "st.global.b32 [%0], %1")::"l"(to), "r"(value), "r"(static_cast<int>(wanted)));
}

__device__ __forceinline__ void store_if(bool wanted, uint16_t *to, uint16_t value)
{
    asm volatile(GW_IF_WANTED(2, "st.global.b16 [%0], %1")::"l"(to), "h"(value), "r"(static_cast<int>(wanted)));
}

__device__ __forceinline__ void store_if(bool wanted, float *to, float value)
{
    store_if(wanted, reinterpret_cast<uint32_t *>(to), __float_as_uint(value));
}

__device__ __forceinline__ void store_if(bool wanted, float2 *to, float2 value)
{
    asm volatile(GW_IF_WANTED(3, "st.global.v2.f32 [%0], {%1, %2}")::"l"(to), "f"(value.x), "f"(value.y),
                 "r"(static_cast<int>(wanted)));
}

__device__ __forceinline__ void store_if(bool wanted, uint4 *to, uint4 value)
{
    asm volatile(GW_IF_WANTED(5, "st.global.v4.b32 [%0], {%1, %2, %3, %4}")::"l"(to), "r"(value.x), "r"(value.y),
                 "r"(value.z), "r"(value.w), "r"(static_cast<int>(wanted)));
}

/* Read each time: the compiler would otherwise keep repeated reads in registers, which a GEMM's sums cannot spare. */
__device__ __forceinline__ uint4 read_shared(uint32_t address)
{
    uint4 value;
    asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address));
    return value;
}

template <int COUNT>
__device__ __forceinline__ void read_shared(float (&values)[COUNT], uint32_t address, int between_fours = 16)
{
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        uint4 four = read_shared(address + i / 4 * between_fours);
        values[i] = __uint_as_float(four.x);
        values[i + 1] = __uint_as_float(four.y);
        values[i + 2] = __uint_as_float(four.z);
        values[i + 3] = __uint_as_float(four.w);
    }
}

__device__ __forceinline__ float4 read_shared_if(bool wanted, uint32_t address)
{
    float4 value = {};
    asm volatile(GW_IF_WANTED(5, "ld.shared.v4.f32 {%0, %1, %2, %3}, [%4]")
                 : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
                 : "r"(address), "r"(static_cast<int>(wanted)));
    return value;
}

__device__ __forceinline__ float2 read_shared_pair_if(bool wanted, uint32_t address)
{
    float2 value = {};
    asm volatile(GW_IF_WANTED(3, "ld.shared.v2.f32 {%0, %1}, [%2]")
                 : "+f"(value.x), "+f"(value.y)
                 : "r"(address), "r"(static_cast<int>(wanted)));
    return value;
}
