/* What each activation computes, for the kernels of both processors. All of them pass a NaN on. */
#pragma once

#include "problem/problem.h"

#include <math.h>

GW_INLINE float gw_activation_apply(gw_activation activation, float x)
{
    const float sqrt_half = 0.70710678f, sqrt_two_over_pi = 0.79788456f;
    switch (activation) {
    case GW_GELU:
        return 0.5f * x * (1.0f + erff(sqrt_half * x));
    case GW_GELU_TANH:
        return 0.5f * x * (1.0f + tanhf(sqrt_two_over_pi * (x + 0.044715f * x * x * x)));
    case GW_RELU:
        return x < 0.0f ? 0.0f : x;
    case GW_SILU:
        return x / (1.0f + expf(-x));
    case GW_TANH:
        return tanhf(x);
    case GW_SIGMOID:
        return 1.0f / (1.0f + expf(-x));
    case GW_IDENTITY:
        break;
    }
    return x;
}
