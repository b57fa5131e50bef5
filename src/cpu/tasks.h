/* How the CPU kernels divide their rows and their workspace between threads. */
#pragma once

#include "problem/problem.h"

GW_INLINE int64_t gw_live_rows(int64_t rows, const int32_t *live_rows)
{
    return live_rows ? gw_min(*live_rows, rows) : rows;
}

/* Each thread's share of a workspace begins on a cache line. */
GW_INLINE int64_t gw_scratch_stride(int64_t floats)
{
    return gw_round_up(floats, 64 / sizeof(float));
}

GW_INLINE size_t gw_scratch_bytes(const gw_device *device, int64_t floats)
{
    return (size_t)(gw_max(device->processors, 1) * gw_scratch_stride(floats)) * sizeof(float);
}

/* One of a kernel's independent pieces of work: a row, a tile, a head. */
typedef void gw_item_fn(const gw_call *call, int64_t item, float *scratch);

typedef struct gw_items {
    gw_item_fn *run;
    int64_t count;
    int64_t elements;       /* that one item touches, roughly: small items are handed out several at a time */
    int64_t scratch_floats; /* as given to gw_scratch_bytes() */
} gw_items;

void gw_run_items(const gw_stream *stream, const gw_call *call, gw_items items);
