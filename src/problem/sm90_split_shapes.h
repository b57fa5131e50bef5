/* The tiles of the Hopper GEMMs for few rows, and their shared memory: what kernel choice and kernels agree on. */
#pragma once

#include "problem/sm90_shapes.h"

/* X(tile_m, tile_n) */
#define GW_SM90_SPLIT_TILES(X) X(8, 64) X(16, 64) X(32, 64) X(64, 64) X(8, 128) X(16, 128) X(32, 128) X(64, 128)
#define GW_SM90_TF32X3_TILES(X) X(16, 64) X(32, 64) X(64, 64) X(64, 128) X(96, 128)
/* X(tile_m, tile_n, stages), where a stage is 64 of k that each warp holds in registers */
#define GW_SM90_RESIDENT_TILES(X)                                                                                      \
    X(8, 16, 2) X(8, 32, 2) X(16, 16, 2) X(16, 32, 2) X(16, 48, 2) X(8, 16, 4) X(16, 16, 4)

/* A thread's registers, capped so that the next kernels' blocks fit beside its own. */
#define GW_SM90_SPLIT_REGISTERS(tile_m, tile_n) ((tile_m) == 8 ? 64 : (tile_m) == 64 && (tile_n) == 64 ? 168 : 96)

/* The most warps that may divide k, given the registers that a thread needs for the tile. */
#define GW_SM90_RESIDENT_WARP_LIMIT(tile_n, stages) ((tile_n) * (stages) > 64 ? 8 : 12)

GW_INLINE int64_t gw_sm90_resident_warps(gw_tactic tactic, int64_t k)
{
    return gw_ceil_div(k, 64LL * tactic.stages);
}

static inline int64_t gw_sm90_split_slabs(const gw_gemm_problem *gemm)
{
    return gw_ceil_div(gemm->k * gw_dtype_size(gemm->w.dtype), GW_SM90_SLAB_BYTES);
}

static inline bool gw_sm90_pairs_are_aligned(const gw_gemm_problem *gemm)
{
    uintptr_t addresses = (uintptr_t)gemm->y.data | (uintptr_t)gemm->residual.data;
    int64_t counts = gemm->n | gemm->y.stride | (gemm->residual.data ? gemm->residual.stride : 0);
    return counts % 2 == 0 && addresses % (2 * (uintptr_t)gw_dtype_size(gemm->y.dtype)) == 0;
}

/* What each of so many blocks on one multiprocessor may take. Each also has 1 KB reserved. */
static inline int gw_sm90_shared_bytes_of_each(const gw_device *device, int blocks)
{
    return (device->max_shared_bytes + 1024) / blocks - 1024;
}

/* One pair of tokens' partial sums; the padding spreads a warp's stores over the banks. */
#define GW_SM90_SPLIT_PAIR_BYTES(tile_n) ((tile_n) * 8 + 32)

/* A thread's own sends take a clock each, so large tiles gather their sums in the ring and copy them from there. */
#define GW_SM90_SPLIT_SENDS_IN_BULK(tile_m) ((tile_m) >= 32)

typedef struct gw_sm90_split_layout {
    int stage_bytes;
    int owned_pairs; /* of tokens, that each block of a cluster finishes */
    int partials_offset, constants_offset, bytes;
} gw_sm90_split_layout;

static inline gw_sm90_split_layout gw_sm90_split_layout_of(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    enum { COLUMN_BYTES = 12, TOKEN_BYTES = 16 };
    bool fp32 = gemm->x.dtype == GW_F32;
    int x_planes = fp32 || gemm->x.dtype != gemm->w.dtype ? 2 : 1;
    int stage = (x_planes * tactic.tile_m + tactic.tile_n) * GW_SM90_SLAB_BYTES;
    int pairs = (tactic.tile_m / 2 + tactic.cluster - 1) / tactic.cluster;
    int ring = tactic.stages * stage, constants = tactic.tile_n * COLUMN_BYTES + 2 * pairs * TOKEN_BYTES;
    int pair_bytes = GW_SM90_SPLIT_PAIR_BYTES(tactic.tile_n), partials = pairs * tactic.cluster * pair_bytes;
    int outgoing = tactic.cluster > 1 ? tactic.tile_m / 2 * pair_bytes : 0;
    int partials_offset = GW_SM90_HEADER_BYTES + (GW_SM90_SPLIT_SENDS_IN_BULK(tactic.tile_m) ? outgoing : ring);
    int constants_offset = (int)gw_max(GW_SM90_HEADER_BYTES + ring, partials_offset + partials);
    gw_sm90_split_layout layout = {stage, pairs, partials_offset, constants_offset, constants_offset + constants};
    return layout;
}
