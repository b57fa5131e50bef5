/* The operations of cpu/avx2/vector.h, on 16 lanes. */
#pragma once

#include "base/e4m3_x86.h"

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

static inline vec vec_load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

static inline vec vec_load_bf16(const void *from)
{
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

static inline void vec_load_e4m3(const void *from, vec *first, vec *second)
{
    typedef uint16_t halves __attribute__((vector_size(64)));
    const halves extended = (halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
    const __m512i bits = (__m512i)GW_E4M3_HALF_BITS(extended);
    *first = _mm512_cvtph_ps(_mm512_castsi512_si256(bits));
    *second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(bits, 1));
}

static inline void vec_store_totals(float *to, vec a, vec b)
{
    const vec mixed = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const __m256 eight = _mm512_castps512_ps256(mixed) + _mm512_extractf32x8_ps(mixed, 1);
    const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    _mm_storeu_si64(to, (__m128i)(four + _mm_movehl_ps(four, four)));
}

/* Interleaving the upper rows with the lower ones four times over transposes them. */
static inline void vec_transpose(vec rows[LANES])
{
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 ? high : low, rows[i / 2 + LANES / 2]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

static inline vec vec_add_pairs(vec a, vec b)
{
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_ps(a, even, b) +
           _mm512_permutex2var_ps(a, _mm512_or_si512(even, _mm512_set1_epi32(1)), b);
}
