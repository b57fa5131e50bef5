/* Small macros and integer helpers for C and CUDA sources alike. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define GW_BEGIN_C extern "C" {
#define GW_END_C }
#else
#define GW_BEGIN_C
#define GW_END_C
#endif

/* For logic that is written once and compiled for both processors. */
#ifdef __CUDACC__
#define GW_INLINE static __host__ __device__ __forceinline__
#else
#define GW_INLINE static inline
#endif

#define GW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

GW_INLINE int64_t gw_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

GW_INLINE int64_t gw_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

GW_INLINE int64_t gw_ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

GW_INLINE int64_t gw_round_up(int64_t a, int64_t multiple)
{
    return gw_ceil_div(a, multiple) * multiple;
}
