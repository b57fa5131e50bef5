/* The operations of cpu/avx2/vector.h, on 16 lanes. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

/* A tile's 24 sums leave 8 registers, and its 14 loads a step hide behind 24 multiplications. */
enum { LANES = 16, TILE_ROWS = 12 };
#define FOR_EACH_TILE_HEIGHT(apply)                                                                                    \
    apply(1) apply(2) apply(3) apply(4) apply(5) apply(6) apply(7) apply(8) apply(9) apply(10) apply(11) apply(12)

typedef float vec __attribute__((vector_size(64)));

static inline vec vec_splat(float value)
{
    return _mm512_set1_ps(value);
}

static inline vec vec_load(const float *from)
{
    return _mm512_loadu_ps(from);
}

static inline void vec_store(float *to, vec value)
{
    _mm512_storeu_ps(to, value);
}

static inline __mmask16 first_lanes(int64_t count)
{
    return (__mmask16)(count >= LANES ? 0xffff : (1U << count) - 1);
}

static inline vec vec_load_first(const float *from, int64_t count)
{
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

static inline void vec_store_first(float *to, vec value, int64_t count)
{
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

static inline vec vec_fma(vec a, vec b, vec addend)
{
    return _mm512_fmadd_ps(a, b, addend);
}

static inline vec vec_accumulate(vec sum, vec a, vec b)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

static inline vec vec_max(vec a, vec b)
{
    return _mm512_max_ps(a, b);
}

static inline vec vec_if_negative(vec test, vec then, vec otherwise)
{
    return _mm512_mask_blend_ps(_mm512_movepi32_mask(_mm512_castps_si512(test)), otherwise, then);
}
