/* An FP32 layer norm in three passes over a row, which stays in L1: the mean, the variance about it, the result. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/tasks.h"

#include <math.h>

/* The sum of x - centre, or of its squares. */
static inline float sum_deviations(const float *x, int64_t width, float centre, bool squared)
{
    vec sums = vec_splat(0);
    float total = 0;
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) {
        vec deviation = vec_load(x + i) - centre;
        sums += squared ? deviation * deviation : deviation;
    }
    for (; i < width; i++)
        total += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

static void normalise_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_norm_problem *problem = &call->problem.norm;
    const gw_norm_constants norm = problem->norm;
    const int64_t width = problem->width;
    const float *x = gw_matrix_at(problem->x, row, 0);
    float *y = gw_matrix_at(problem->y, row, 0);

    float mean = problem->kind == GW_RMS_NORM ? 0 : sum_deviations(x, width, 0, false) / (float)width;
    float scale = 1 / sqrtf(sum_deviations(x, width, mean, true) / (float)width + norm.epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t count = width - i;
        vec unit = (vec_load_first(x + i, count) - mean) * scale;
        vec gain = vec_load_first(norm.gain + i, count);
        vec shift = norm.shift ? vec_load_first(norm.shift + i, count) : vec_splat(0);
        vec_store_first(y + i, vec_fma(unit, gain, shift), count);
    }
}

static void run_norm(const gw_stream *stream, const gw_call *call)
{
    const gw_norm_problem *norm = &call->problem.norm;
    gw_run_items(stream, call, (gw_items){normalise_row, gw_live_rows(norm->rows, norm->live_rows), norm->width, 0});
}
