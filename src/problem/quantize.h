/* The arguments of a conversion to e4m3. problem.h has the conventions. */
#pragma once

#include "base/tensor.h"

/* y = x / scale, rounded to the nearest e4m3 value and saturating at 448. NaN stays NaN.
 *
 * A dynamic scale is written: it is the largest finite magnitude over 448, or 1 where that is 0. A static one is read.
 */
typedef struct gw_quantize_problem {
    int64_t rows, width;
    gw_matrix x, y;
    float *scales; /* [rows] or [1] */
    bool each_row, dynamic;
} gw_quantize_problem;
