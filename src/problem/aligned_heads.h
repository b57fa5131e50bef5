#pragma once

#include "problem/attention.h"

/* Whether every head of every token starts on a multiple of 16 bytes. */
GW_INLINE bool gw_heads_are_aligned(gw_heads heads, gw_dtype dtype)
{
    const int64_t strides = heads.token_stride | heads.head_stride | heads.batch_stride;
    return ((uintptr_t)heads.data | (uintptr_t)(strides * gw_dtype_size(dtype))) % 16 == 0;
}
