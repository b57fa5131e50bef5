/* The exponential and the activations, lane by lane, as accurate as their FP32 formulas in problem/activation.h.
 * The polynomials are minimax fits, highest power first. */
#pragma once

#include "problem/problem.h"

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

static inline vec vec_abs(vec x)
{
    return (vec)((vec_bits)x & 0x7fffffff);
}

static inline vec polynomial(vec x, const float *coefficients, size_t count)
{
    vec sum = vec_splat(coefficients[0]);
#pragma GCC unroll 8
    for (size_t i = 1; i < count; i++)
        sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    return sum;
}

/* e^x = power (1 + excess), for x <= 0. From -88 down the power of two has no exponent left, and is exactly 0. */
typedef struct exponential {
    vec power, excess;
} exponential;

static inline exponential split_exponential(vec x)
{
    /* (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2. The fit's relative error in e^r - 1 is 1.4e-8. */
    static const float series[] = {0.0013882526f, 0.00836654101f, 0.0416672006f, 0.166665435f, 0.49999997f};
    const float log2_e = 1.44269504f, ln_2_high = 0.693147182f, ln_2_low = -1.90465421e-9f;
    /* Adding this rounds to an integer, and leaves that integer with FP32's exponent bias in the lowest bits. */
    const float rounder = 0x1.8p23f + 127;

    x = vec_max(vec_splat(-88), x);
    vec biased = vec_fma(x, vec_splat(log2_e), vec_splat(rounder)), n = biased - rounder;
    vec r = vec_fma(n, vec_splat(-ln_2_low), vec_fma(n, vec_splat(-ln_2_high), x));
    return (exponential){(vec)((vec_bits)biased << 23), vec_fma(polynomial(r, series, GW_COUNT(series)), r * r, r)};
}

/* For x <= 0. */
static inline vec vec_exp(vec x)
{
    exponential e = split_exponential(x);
    return vec_fma(e.power, e.excess, e.power);
}

static inline vec vec_sigmoid(vec x)
{
    vec e = vec_exp(-vec_abs(x));
    return vec_if_negative(x, e, vec_splat(1)) / (1 + e);
}

/* Through e^x - 1, which keeps its digits near 0. */
static inline vec vec_tanh(vec x)
{
    exponential e = split_exponential(-2 * vec_abs(x));
    vec less_one = vec_fma(e.power, e.excess, e.power - 1), magnitude = vec_abs(less_one / (2 + less_one));
    return vec_if_negative(x, -magnitude, magnitude);
}

/* The normal distribution's tail beyond |x| is t P(t) e^(-x^2 / 2), with t = 1 / (1 + 9 |x| / 32). The fit's relative
 * error is 5e-8 (1 + x^2 / 2), no more than comes of rounding the exponent. */
static inline vec vec_gelu(vec x)
{
    static const float series[] = {0.0333947241f, -0.182800591f, 0.320168108f, -0.163284063f,
                                   0.188996181f,  0.0752269253f, 0.116351493f, 0.111947201f};
    vec t = 1 / vec_fma(vec_abs(x), vec_splat(9.0f / 32), vec_splat(1));
    vec tail = t * polynomial(t, series, GW_COUNT(series)) * vec_exp(-0.5f * x * x);
    return x * vec_if_negative(x, tail, 1 - tail);
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
static inline vec vec_gelu_tanh(vec x)
{
    const float twice_sqrt_two_over_pi = 1.59576912f;
    vec slope = vec_fma(x * x, vec_splat(0.044715f * twice_sqrt_two_over_pi), vec_splat(twice_sqrt_two_over_pi));
    return x * vec_sigmoid(x * slope);
}

static inline __attribute__((always_inline)) vec vec_activate(gw_activation activation, vec x)
{
    switch (activation) {
    case GW_GELU:
        return vec_gelu(x);
    case GW_GELU_TANH:
        return vec_gelu_tanh(x);
    case GW_RELU:
        return vec_max(vec_splat(0), x);
    case GW_SILU:
        return x * vec_sigmoid(x);
    case GW_TANH:
        return vec_tanh(x);
    case GW_SIGMOID:
        return vec_sigmoid(x);
    case GW_IDENTITY:
        break;
    }
    return x;
}
