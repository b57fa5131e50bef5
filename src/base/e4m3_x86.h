/* Widening e4m3 through fp16, whose conversion takes subnormals at full speed. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

/* An e4m3 value is this many times the fp16 value that has the same exponent and mantissa fields. */
#define GW_E4M3_HALF_FACTOR 256.0F

/* For a vector of 16-bit lanes that hold sign-extended bytes. The shift leaves a copy of the sign in the top bit of
 * the exponent. That bit must be set only for NaN, which is the one pattern where adding 1 carries into it. */
#define GW_E4M3_HALF_BITS(extended) (((extended) << 7) ^ ((((extended) << 7) + 0x80) & 0x4000))

__attribute__((target("avx2"))) static inline __m256i gw_e4m3_as_halves(__m128i bytes)
{
    typedef uint16_t halves __attribute__((vector_size(32)));
    const halves extended = (halves)_mm256_cvtepi8_epi16(bytes);
    return (__m256i)GW_E4M3_HALF_BITS(extended);
}
