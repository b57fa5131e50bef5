#pragma once

#include "base/tensor.h"

/* Whether every row starts on a multiple of 16 bytes, as TMA and the widest loads need. */
GW_INLINE bool gw_rows_are_aligned(gw_matrix matrix)
{
    return (uintptr_t)matrix.data % 16 == 0 && matrix.stride * gw_dtype_size(matrix.dtype) % 16 == 0;
}
