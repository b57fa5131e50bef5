/* What the conversions to e4m3 agree on, so that every device gives the same bits. */
#pragma once

#include "base/tensor.h"

#include <float.h>
#include <math.h>

/* For a tensor's dynamic scale, the workspace holds the peaks of at most this many parts of x. */
enum { GW_QUANTIZE_PEAKS = 1024 };

/* Infinities and NaN leave the peak as it is. */
GW_INLINE float gw_raise_peak(float peak, float value)
{
    float magnitude = fabsf(value);
    return magnitude > peak && magnitude <= FLT_MAX ? magnitude : peak;
}

GW_INLINE float gw_scale_for_peak(float peak)
{
    float scale = peak / GW_E4M3_MAX;
    return scale > 0 ? scale : 1;
}
