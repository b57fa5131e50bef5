/* What a Hopper GEMM's tactic is expected to cost, in microseconds, as one kernel in a model's chain. */
#pragma once

#include "problem/sm90_shapes.h"

/* Estimates fitted to whole models come out at about this multiple of the time in a plain chain. */
#define GW_SM90_ESTIMATE_SCALE 1.35

float gw_sm90_dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k);

/* Whether reading the weights, and not the wait for one's neighbours, is most of the time for few rows. */
static inline bool gw_sm90_streams_weights(const gw_gemm_problem *gemm)
{
    return gemm->w.dtype == GW_E4M3 || (gemm->w.dtype != GW_F32 && gemm->n * gemm->k > 3000000);
}

static inline int64_t gw_sm90_slabs(const gw_gemm_problem *gemm)
{
    return gw_ceil_div(gemm->k * gw_dtype_size(gemm->x.dtype), GW_SM90_SLAB_BYTES);
}

static inline int64_t gw_sm90_tiles(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return gw_ceil_div(gemm->m, tactic.tile_m) * gw_ceil_div(gemm->n, tactic.tile_n);
}
