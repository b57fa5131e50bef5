/* What the algorithms in cpu/vector/ need of an instruction set, beyond C's operators on vector types. */
#pragma once

#include "base/e4m3_x86.h"

#include <immintrin.h>
#include <stdint.h>

/* A tile's 12 sums, two operands and one broadcast take 15 of the 16 registers. */
enum { LANES = 8, TILE_ROWS = 6 };
#define FOR_EACH_TILE_HEIGHT(apply) apply(1) apply(2) apply(3) apply(4) apply(5) apply(6)

typedef float vec __attribute__((vector_size(32)));

static inline vec vec_splat(float value)
{
    return _mm256_set1_ps(value);
}

static inline vec vec_load(const float *from)
{
    return _mm256_loadu_ps(from);
}

static inline void vec_store(float *to, vec value)
{
    _mm256_storeu_ps(to, value);
}

static inline __m256i first_lanes(int64_t count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* These two touch `count` elements, or all lanes where it is larger. The other lanes load as zero. */
static inline vec vec_load_first(const float *from, int64_t count)
{
    if (count >= LANES)
        return vec_load(from);
    return _mm256_maskload_ps(from, first_lanes(count));
}

static inline void vec_store_first(float *to, vec value, int64_t count)
{
    if (count >= LANES)
        vec_store(to, value);
    else
        _mm256_maskstore_ps(to, first_lanes(count), value);
}

static inline vec vec_fma(vec a, vec b, vec addend)
{
    return _mm256_fmadd_ps(a, b, addend);
}

/* vec_fma() in place. Left to choose the register, GCC moves a tile's sums about and spills some. */
static inline vec vec_accumulate(vec sum, vec a, vec b)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

/* Gives b where either is NaN. */
static inline vec vec_max(vec a, vec b)
{
    return _mm256_max_ps(a, b);
}

static inline vec vec_if_negative(vec test, vec then, vec otherwise)
{
    return _mm256_blendv_ps(otherwise, then, test);
}

static inline vec vec_load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

static inline vec vec_load_bf16(const void *from)
{
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

/* Two vectors, GW_E4M3_HALF_FACTOR times too small. */
static inline void vec_load_e4m3(const void *from, vec *first, vec *second)
{
    const __m256i halves = gw_e4m3_as_halves(_mm_loadu_si128(from));
    *first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    *second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

/* The sum of a's lanes, then of b's. */
static inline void vec_store_totals(float *to, vec a, vec b)
{
    const vec mixed = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m128 four = _mm256_castps256_ps128(mixed) + _mm256_extractf128_ps(mixed, 1);
    _mm_storeu_si64(to, (__m128i)(four + _mm_movehl_ps(four, four)));
}

/* Each square of 4 x 4 first, and then the squares. */
static inline void vec_transpose(vec rows[LANES])
{
    vec mixed[LANES], squares[LANES];
    for (int i = 0; i < LANES; i++) {
        const vec a = rows[i / 4 * 4 + i % 4 / 2], b = rows[i / 4 * 4 + i % 4 / 2 + 2];
        mixed[i] = i % 2 ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
    }
    for (int i = 0; i < LANES; i++) {
        const vec a = mixed[i / 4 * 4 + i % 4 / 2], b = mixed[i / 4 * 4 + i % 4 / 2 + 2];
        squares[i] = i % 2 ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
    }
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x31);
    }
}

/* The sums of neighbouring lanes: a's, then b's. */
static inline vec vec_add_pairs(vec a, vec b)
{
    return (vec)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), _MM_SHUFFLE(3, 1, 2, 0));
}
