/* What a Hopper GEMM's tactic is expected to cost, in microseconds, as one kernel in a model's chain. */
#pragma once

#include "problem/sm90_shapes.h"

float gw_sm90_resident_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic);
float gw_sm90_dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k);
float gw_sm90_split_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic);

static inline int64_t gw_sm90_slabs(const gw_gemm_problem *gemm)
{
    return gw_ceil_div(gemm->k * gw_dtype_size(gemm->x.dtype), GW_SM90_SLAB_BYTES);
}

static inline int64_t gw_sm90_tiles(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return gw_ceil_div(gemm->m, tactic.tile_m) * gw_ceil_div(gemm->n, tactic.tile_n);
}
