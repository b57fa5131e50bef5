/* The tiles of the mma.sync GEMMs: what kernel choice and kernels agree on. */
#pragma once

#include "problem/problem.h"

enum {
    GW_MMA_SLAB_BYTES = 64, /* of each row of x in one stage */
    GW_MMA_MAX_STAGES = 4
};

/* The sides of the square tiles. */
enum { GW_MMA_SMALL_TILE = 64, GW_MMA_LARGE_TILE = 128, GW_MMA_SMALL_SPLIT_TILE = 16, GW_MMA_LARGE_SPLIT_TILE = 32 };

GW_INLINE int gw_mma_gemm_shared_bytes(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    int w_bytes = GW_MMA_SLAB_BYTES * gw_dtype_size(gemm->w.dtype) / gw_dtype_size(gemm->x.dtype);
    return tactic.stages * (tactic.tile_m * GW_MMA_SLAB_BYTES + tactic.tile_n * w_bytes);
}
