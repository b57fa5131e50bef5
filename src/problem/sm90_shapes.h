/* The tiles of the Hopper GEMMs and the shared memory that they take: what kernel choice and kernels agree on. */
#pragma once

#include "problem/alignment.h"
#include "problem/problem.h"

enum {
    GW_SM90_SLAB_BYTES = 128, /* of each operand row in one stage: the width of the largest swizzle */
    GW_SM90_MAX_STAGES = 16,
    GW_SM90_HEADER_BYTES = 1024, /* barriers; keeps the tiles on the swizzle's period */
    GW_SM90_DENSE_CHUNK = 32     /* columns that a quad of threads finishes at a time */
};

/* X(tile_m, tile_n) */
#define GW_SM90_DENSE_TILES(X)                                                                                         \
    X(64, 32) X(64, 64) X(64, 96) X(128, 64) X(128, 96) X(128, 128) X(128, 160) X(128, 192) X(128, 256)

/* Warpgroups can take a tile each if its sums fit one group's registers. */
#define GW_SM90_DENSE_CAN_TAKE_TURNS(tile_m, tile_n) ((tile_m) == 128 && (tile_n) >= 96 && (tile_n) <= 192)
/* Registers allow a second block, of this kernel or the next, on the same multiprocessor. */
#define GW_SM90_DENSE_IS_LIGHT(tile_m, tile_n) ((tile_m) * (tile_n) <= 128 * 64)
#define GW_SM90_DENSE_CAN_DIVIDE_K(tile_n) ((tile_n) <= 128)
/* Accurate e4m3 sums take a second set of registers, which the larger light tiles lack. */
#define GW_SM90_DENSE_CAN_PROMOTE(tile_m, tile_n)                                                                      \
    (!GW_SM90_DENSE_IS_LIGHT(tile_m, tile_n) || (tile_m) * (tile_n) <= 64 * 96)

/* Whether a problem needs the dense kernel's slower epilogue, which takes anything. */
GW_INLINE bool gw_sm90_dense_is_general(const gw_gemm_problem *gemm)
{
    if (gemm->y.dtype == GW_F32 || gemm->n % GW_SM90_DENSE_CHUNK != 0 || !gw_rows_are_aligned(gemm->y))
        return true;
    if (gemm->residual.data)
        return gemm->activation != GW_IDENTITY || !gw_rows_are_aligned(gemm->residual);
    return gemm->y_moments || gemm->activation == GW_SILU || gemm->activation == GW_TANH ||
           gemm->activation == GW_SIGMOID;
}

GW_INLINE bool gw_sm90_dense_promotes(const gw_gemm_problem *gemm)
{
    return gemm->x.dtype == GW_E4M3 && !gemm->fast_accumulation;
}

/* A residual holds stages of the ring through one group's epilogue, which would stop the other group. */
GW_INLINE bool gw_sm90_dense_can_take_turns(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return GW_SM90_DENSE_CAN_TAKE_TURNS(tactic.tile_m, tactic.tile_n) && !gemm->residual.data &&
           !gw_sm90_dense_is_general(gemm) && !gw_sm90_dense_promotes(gemm);
}

/* Where k is divided, each block finishes some of the tile's warps, and receives the others' sums for them. */
GW_INLINE int gw_sm90_dense_inbox_bytes(gw_tactic tactic)
{
    int owned_warps = (tactic.tile_m / 16 + tactic.cluster - 1) / tactic.cluster;
    return owned_warps * (tactic.cluster - 1) * 16 * tactic.tile_n * 4;
}

/* After the stages come two tiles' constants: 12 bytes a column and 16 a row. */
GW_INLINE int gw_sm90_dense_shared_bytes(gw_tactic tactic, bool divides_k)
{
    return GW_SM90_HEADER_BYTES + tactic.stages * (tactic.tile_m + tactic.tile_n) * GW_SM90_SLAB_BYTES +
           2 * (12 * tactic.tile_n + 16 * tactic.tile_m) + (divides_k ? gw_sm90_dense_inbox_bytes(tactic) : 0);
}

/* The clusters that run at once at one block a multiprocessor. A cluster stays inside a group of at most 18
 * multiprocessors, whose sizes vary from chip to chip, so clusters of more than two leave some idle. */
GW_INLINE int gw_sm90_resident_clusters(const gw_device *device, int cluster)
{
    int usable_percent = cluster <= 2 ? 100 : cluster == 6 ? 75 : 91;
    return (int)gw_max(1, device->processors * usable_percent / 100 / cluster);
}

/* A block that takes no more than this leaves room for another, which also has 1 KB reserved. */
GW_INLINE int gw_sm90_half_shared_bytes(const gw_device *device)
{
    return (device->max_shared_bytes - 1024) / 2;
}

/* Whether a second block, of this kernel or the next, fits on the same multiprocessor. */
GW_INLINE bool gw_sm90_dense_leaves_room(const gw_device *device, gw_tactic tactic, bool divides_k)
{
    return GW_SM90_DENSE_IS_LIGHT(tactic.tile_m, tactic.tile_n) &&
           gw_sm90_dense_shared_bytes(tactic, divides_k) <= gw_sm90_half_shared_bytes(device);
}
