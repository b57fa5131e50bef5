/* The plain kernels widen a row to FP32, work on it with these, and narrow the result once. */
#pragma once

#include "problem/problem.h"

#include <math.h>

static inline void gw_row_load(float *values, gw_matrix matrix, int64_t row, int64_t column, int64_t count)
{
    gw_widen(values, gw_matrix_at(matrix, row, column), matrix.dtype, (size_t)count);
}

static inline void gw_row_store(gw_matrix matrix, int64_t row, int64_t column, const float *values, int64_t count)
{
    gw_narrow(gw_matrix_at(matrix, row, column), matrix.dtype, values, (size_t)count);
}

static inline void gw_row_fill(float *values, float value, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = value;
}

static inline void gw_row_add(float *sums, float weight, const float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        sums[i] += weight * values[i];
}

static inline void gw_row_divide(float *values, float divisor, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] /= divisor;
}

/* Several running sums round less than one, and leave the compiler free to use vectors. */
static inline float gw_row_dot(const float *a, const float *b, int64_t count)
{
    enum { SUMS = 16 };
    float sums[SUMS] = {0}, total = 0;
    int64_t i = 0;
    for (; i + SUMS <= count; i += SUMS)
        for (int j = 0; j < SUMS; j++)
            sums[j] += a[i + j] * b[i + j];
    for (; i < count; i++)
        total += a[i] * b[i];
    for (int j = 0; j < SUMS; j++)
        total += sums[j];
    return total;
}

static inline float gw_row_sum(const float *values, int64_t count)
{
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

static inline void gw_row_softmax(float *scores, int64_t count)
{
    float highest = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        highest = fmaxf(highest, scores[i]);
    for (int64_t i = 0; i < count; i++)
        scores[i] = expf(scores[i] - highest);
    gw_row_divide(scores, gw_row_sum(scores, count), count);
}

static inline void gw_row_layer_norm(float *values, gw_norm_constants norm, int64_t width)
{
    float mean = gw_row_sum(values, width) / (float)width;
    for (int64_t i = 0; i < width; i++)
        values[i] -= mean;
    float scale = 1 / sqrtf(gw_row_dot(values, values, width) / (float)width + norm.epsilon);
    for (int64_t i = 0; i < width; i++)
        values[i] = values[i] * scale * norm.gain[i] + norm.shift[i];
}
