/* What a Hopper GEMM's tactic is expected to cost, in microseconds, as one kernel in a model's chain. */
#pragma once

#include "problem/sm90_shapes.h"

/* Estimates fitted to whole models come out at about this multiple of the time in a plain chain. */
#define GW_SM90_ESTIMATE_SCALE 1.35

float gw_sm90_dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k);

static inline int64_t gw_sm90_slabs(const gw_gemm_problem *gemm)
{
    return gw_ceil_div(gemm->k * gw_dtype_size(gemm->x.dtype), GW_SM90_SLAB_BYTES);
}

static inline int64_t gw_sm90_tiles(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return gw_ceil_div(gemm->m, tactic.tile_m) * gw_ceil_div(gemm->n, tactic.tile_n);
}
