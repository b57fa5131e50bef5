#include "base/tensor.h"

#include <string.h>

#ifdef __x86_64__
#include "base/e4m3_x86.h"
#endif

const char *gw_dtype_name(gw_dtype dtype)
{
    switch (dtype) {
    case GW_DTYPE_AUTO:
        return "auto";
    case GW_F32:
        return "fp32";
    case GW_F16:
        return "fp16";
    case GW_BF16:
        return "bf16";
    case GW_E4M3:
        return "e4m3";
    }
    return "unknown";
}

/* The bits of FP32 magnitudes. */
enum {
    F32_INFINITY = 0x7f800000,
    F32_QUIET = 0x00400000,
    F16_REBIAS = (127 - 15) << 23,
    F16_LEAST_NORMAL = (127 - 14) << 23,
    F16_OVERFLOW = 0x477ff000 /* 65520, the first to round to infinity */
};

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* In both directions a NaN becomes quiet and keeps the top of its payload, as with F16C. */
static float widen_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffU;
    if (magnitude < 0x0400)
        return float_of(sign | bits_of((float)magnitude * 0x1p-24f));
    if (magnitude < 0x7c00)
        return float_of(sign | ((magnitude << 13) + F16_REBIAS));
    return float_of(sign | F32_INFINITY | magnitude << 13 | (magnitude > 0x7c00 ? F32_QUIET : 0));
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint16_t narrow_f16(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > F32_INFINITY)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= F16_OVERFLOW)
        return (uint16_t)(sign | 0x7c00);
    if (magnitude >= F16_LEAST_NORMAL)
        return (uint16_t)(sign | shift_to_nearest_even(magnitude - F16_REBIAS, 13));
    /* Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
    return (uint16_t)(sign | (bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f)));
}

static float widen_bf16(uint16_t half)
{
    return float_of((uint32_t)half << 16);
}

static uint16_t narrow_bf16(float value)
{
    uint32_t bits = bits_of(value);
    bool is_nan = (bits & 0x7fffffff) > F32_INFINITY;
    return (uint16_t)(is_nan ? (bits | F32_QUIET) >> 16 : shift_to_nearest_even(bits, 16));
}

enum { E4M3_NAN = 0x7f, E4M3_LARGEST = 0x7e, E4M3_REBIAS = (127 - 7) << 23, E4M3_LEAST_NORMAL = (127 - 6) << 23 };

static float widen_e4m3(uint8_t byte)
{
    uint32_t sign = (uint32_t)(byte & 0x80) << 24, magnitude = byte & 0x7fU;
    if (magnitude < 0x08)
        return float_of(sign | bits_of((float)magnitude * 0x1p-9f));
    return float_of(sign | (magnitude == E4M3_NAN ? F32_INFINITY | F32_QUIET : (magnitude << 20) + E4M3_REBIAS));
}

static uint8_t narrow_e4m3(float value)
{
    uint32_t sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > F32_INFINITY)
        return E4M3_NAN;
    if (magnitude >= bits_of(GW_E4M3_MAX))
        return (uint8_t)(sign | E4M3_LARGEST);
    if (magnitude >= E4M3_LEAST_NORMAL)
        return (uint8_t)(sign | shift_to_nearest_even(magnitude - E4M3_REBIAS, 20));
    /* Floats just above 2^14 are 2^-9 apart, as the subnormals are. */
    return (uint8_t)(sign | (bits_of(float_of(magnitude) + 0x1p14f) - bits_of(0x1p14f)));
}

static uint16_t load_half(const void *stored, size_t index)
{
    uint16_t half;
    memcpy(&half, (const char *)stored + index * sizeof half, sizeof half);
    return half;
}

static void store_half(void *stored, size_t index, uint16_t half)
{
    memcpy((char *)stored + index * sizeof half, &half, sizeof half);
}

#ifdef __x86_64__
/* These convert whole vectors, and return how many elements that was. */
__attribute__((target("f16c"))) static size_t widen_with_f16c(float *out, const char *stored, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)(stored + 2 * i))));
    return i;
}

__attribute__((target("f16c"))) static size_t narrow_with_f16c(char *stored, const float *in, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((__m128i_u *)(stored + 2 * i), halves);
    }
    return i;
}

__attribute__((target("avx2,f16c"))) static size_t widen_e4m3_with_avx2(float *out, const char *stored, size_t count)
{
    size_t i = 0;
    for (; i + 16 <= count; i += 16) {
        const __m256i halves = gw_e4m3_as_halves(_mm_loadu_si128((const __m128i_u *)(stored + i)));
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * GW_E4M3_HALF_FACTOR);
        _mm256_storeu_ps(out + i + 8, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * GW_E4M3_HALF_FACTOR);
    }
    return i;
}

/* narrow_e4m3(), with each branch as a choice between lanes. */
__attribute__((target("avx2"))) static size_t narrow_e4m3_with_avx2(char *stored, const float *in, size_t count)
{
    typedef int32_t words __attribute__((vector_size(32)));
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const words bits = (words)_mm256_loadu_ps(in + i), is_nan = (bits & 0x7fffffff) > F32_INFINITY;
        const words magnitude = (words)_mm256_min_ps((__m256)(bits & 0x7fffffff), _mm256_set1_ps(GW_E4M3_MAX));
        const words normal = (magnitude - E4M3_REBIAS + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
        const words subnormal = (words)((__m256)magnitude + 0x1p14f) - (int32_t)bits_of(0x1p14f);
        const words is_normal = magnitude >= E4M3_LEAST_NORMAL;
        const words number = (bits >> 24 & 0x80) | (normal & is_normal) | (subnormal & ~is_normal);
        const __m256i bytes = (__m256i)((number & ~is_nan) | (E4M3_NAN & is_nan));
        const __m128i pairs = _mm_packs_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
        _mm_storel_epi64((__m128i_u *)(stored + i), _mm_packus_epi16(pairs, pairs));
    }
    return i;
}
#endif

void gw_widen(float *out, const void *stored, gw_dtype dtype, size_t count)
{
    size_t i = 0;
    if (dtype == GW_F16) {
#ifdef __x86_64__
        if (__builtin_cpu_supports("f16c"))
            i = widen_with_f16c(out, stored, count);
#endif
        for (; i < count; i++)
            out[i] = widen_f16(load_half(stored, i));
    } else if (dtype == GW_BF16) {
        for (; i < count; i++)
            out[i] = widen_bf16(load_half(stored, i));
    } else if (dtype == GW_E4M3) {
#ifdef __x86_64__
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"))
            i = widen_e4m3_with_avx2(out, stored, count);
#endif
        for (; i < count; i++)
            out[i] = widen_e4m3(((const uint8_t *)stored)[i]);
    } else if (count > 0) {
        memmove(out, stored, count * sizeof *out);
    }
}

void gw_narrow(void *stored, gw_dtype dtype, const float *in, size_t count)
{
    size_t i = 0;
    if (dtype == GW_F16) {
#ifdef __x86_64__
        if (__builtin_cpu_supports("f16c"))
            i = narrow_with_f16c(stored, in, count);
#endif
        for (; i < count; i++)
            store_half(stored, i, narrow_f16(in[i]));
    } else if (dtype == GW_BF16) {
        for (; i < count; i++)
            store_half(stored, i, narrow_bf16(in[i]));
    } else if (dtype == GW_E4M3) {
#ifdef __x86_64__
        if (__builtin_cpu_supports("avx2"))
            i = narrow_e4m3_with_avx2(stored, in, count);
#endif
        for (; i < count; i++)
            ((uint8_t *)stored)[i] = narrow_e4m3(in[i]);
    } else if (count > 0) {
        memmove(stored, in, count * sizeof *in);
    }
}

static const void *scale_address(gw_stored_scales scales, int64_t row, int64_t column)
{
    const int64_t index = row * scales.row_stride + column * scales.column_stride;
    return scales.data ? (const char *)scales.data + index * gw_dtype_size(scales.dtype) : NULL;
}

gw_tensor gw_tensor_rows(const gw_tensor *tensor, int64_t first, int64_t count)
{
    gw_tensor rows = *tensor;
    rows.data = (const char *)tensor->data + first * tensor->columns * gw_dtype_size(tensor->dtype);
    rows.rows = count;
    rows.scales.data = scale_address(tensor->scales, first, 0);
    return rows;
}

float gw_tensor_scale(const gw_tensor *tensor, int64_t row, int64_t column)
{
    float scale = 1;
    if (tensor->scales.data)
        gw_widen(&scale, scale_address(tensor->scales, row, column), tensor->scales.dtype, 1);
    return scale;
}

float gw_tensor_value(const gw_tensor *tensor, int64_t row, int64_t column)
{
    const int64_t index = tensor->transposed ? column * tensor->rows + row : row * tensor->columns + column;
    float value;
    gw_widen(&value, (const char *)tensor->data + index * gw_dtype_size(tensor->dtype), tensor->dtype, 1);
    return value * gw_tensor_scale(tensor, row, column);
}
