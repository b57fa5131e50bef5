/* Describing tensors to TMA, the copy engine. */
#pragma once

#include "problem/problem.h"

#include <cuda.h>

GW_BEGIN_C

enum { GW_MAX_AXES = 5 };

typedef struct gw_axis {
    int64_t extent; /* TMA reads zeros outside it */
    int64_t stride; /* in elements; the first axis is contiguous */
    int32_t box;    /* how much of it one copy takes */
} gw_axis;

/* A box's first side must span 64 or 128 bytes; it lands in shared memory with the swizzle of that width. */
gw_status gw_tensor_map(CUtensorMap *map, const void *data, gw_dtype dtype, const gw_axis *axes, int rank,
                        gw_error *err);

/* The same in rows of `row_bytes`. A first side may be shorter, and then leaves the rest of each row as it was. */
gw_status gw_swizzled_map(CUtensorMap *map, const void *data, gw_dtype dtype, int row_bytes, const gw_axis *axes,
                          int rank, gw_error *err);

/* A matrix in boxes of `box_rows` rows by one slab. */
gw_status gw_slab_map(CUtensorMap *map, gw_matrix matrix, int64_t rows, int64_t columns, int box_rows, gw_error *err);

GW_END_C
