/* What a GEMM's kernels multiply rows by. */
#pragma once

#include "problem/gemm.h"

#include <math.h>

typedef struct gw_row_statistics {
    float mean, inverse_deviation;
} gw_row_statistics;

/* Absent moments give the statistics that change nothing. */
static inline gw_row_statistics gw_statistics_of(gw_row_moments moments, int64_t m, int64_t row, int64_t width)
{
    if (!moments.sums)
        return (gw_row_statistics){0, 1};
    float sum = 0, squares = 0;
    for (int64_t part = 0; part < moments.parts; part++) {
        sum += moments.sums[(part * m + row) * 2];
        squares += moments.sums[(part * m + row) * 2 + 1];
    }
    float mean = moments.about_zero ? 0 : sum / (float)width;
    float variance = fmaxf(squares / (float)width - mean * mean, 0);
    return (gw_row_statistics){mean, 1 / sqrtf(variance + moments.epsilon)};
}

static inline float gw_scale_at(gw_scales scales, int64_t row)
{
    return scales.values ? scales.values[scales.each_row ? row : 0] : 1;
}
