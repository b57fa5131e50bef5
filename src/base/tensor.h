/* Element types and views. A view owns nothing, and its strides count elements. */
#pragma once

#include "base/common.h"

#include <godwit/types.h>

GW_BEGIN_C

GW_INLINE int gw_dtype_size(gw_dtype dtype)
{
    return dtype == GW_F32 ? 4 : dtype == GW_E4M3 ? 1 : 2;
}

const char *gw_dtype_name(gw_dtype dtype); /* "fp16" */

#define GW_E4M3_MAX 448.0F

/* Between FP32 and any type, on the host. Stored elements may be unaligned. Rounding is to nearest even; e4m3, which
 * has no infinity, saturates. */
void gw_widen(float *out, const void *stored, gw_dtype dtype, size_t count);
void gw_narrow(void *stored, gw_dtype dtype, const float *in, size_t count);

/* Rows of contiguous elements, on some device. NULL data means that an optional operand is absent. */
typedef struct gw_matrix {
    void *data;
    int64_t stride;
    gw_dtype dtype;
} gw_matrix;

GW_INLINE void *gw_matrix_at(gw_matrix matrix, int64_t row, int64_t column)
{
    return (char *)matrix.data + (row * matrix.stride + column) * gw_dtype_size(matrix.dtype);
}

/* What the stored values of an e4m3 tensor are multiplied by. The strides are those of the tensor's rows and columns:
 * both are 0 for a single scale, and at most one is 1. */
typedef struct gw_stored_scales {
    const void *data; /* NULL for any other tensor */
    gw_dtype dtype;
    int32_t row_stride, column_stride;
} gw_stored_scales;

/* A vector or matrix of a checkpoint: contiguous, in host memory, as stored. A vector has one row. */
typedef struct gw_tensor {
    const void *data;
    int64_t rows, columns;
    gw_dtype dtype;
    bool mapped;     /* in a read-only mapping of a file, so its pages may be dropped and will be read again */
    bool transposed; /* stored as [columns, rows]; only a linear layer's weight may be */
    gw_stored_scales scales;
} gw_tensor;

/* The rows from `first` on of a tensor that is not transposed. */
gw_tensor gw_tensor_rows(const gw_tensor *tensor, int64_t first, int64_t count);

/* An element's scale, or 1; and its value, with that scale applied. */
float gw_tensor_scale(const gw_tensor *tensor, int64_t row, int64_t column);
float gw_tensor_value(const gw_tensor *tensor, int64_t row, int64_t column);

GW_END_C
