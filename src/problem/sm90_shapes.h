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
#define GW_SM90_SPLIT_TILES(X) X(8, 64) X(16, 64) X(32, 64) X(64, 64) X(32, 128) X(64, 128)
#define GW_SM90_TF32X3_TILES(X) X(16, 64) X(32, 64) X(64, 64) X(64, 128) X(96, 128)
/* X(tile_m, tile_n, stages), where a stage is a slab that each warp holds in registers */
#define GW_SM90_RESIDENT_TILES(X)                                                                                      \
    X(8, 16, 2) X(8, 32, 2) X(16, 16, 2) X(16, 32, 2) X(16, 48, 2) X(8, 16, 4) X(16, 16, 4)

/* Warpgroups can take a tile each if its sums fit one group's registers. */
#define GW_SM90_DENSE_CAN_TAKE_TURNS(tile_m, tile_n, with_residual)                                                    \
    ((tile_m) == 128 && (tile_n) >= 96 && (tile_n) <= ((with_residual) ? 160 : 192))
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

GW_INLINE bool gw_sm90_dense_can_take_turns(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return GW_SM90_DENSE_CAN_TAKE_TURNS(tactic.tile_m, tactic.tile_n, gemm->residual.data) &&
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

/* FP32 activations take a second plane, for their low bits. */
GW_INLINE int gw_sm90_split_stage_bytes(int tile_m, int tile_n, bool fp32)
{
    return ((fp32 ? 2 : 1) * tile_m + tile_n) * GW_SM90_SLAB_BYTES;
}

/* The pairs of tokens that each block of a cluster finishes. */
GW_INLINE int gw_sm90_split_owned_pairs(int tile_m, int cluster)
{
    return (tile_m / 2 + cluster - 1) / cluster;
}

/* One pair's partial sums; the padding spreads a warp's stores over the banks. */
GW_INLINE int gw_sm90_split_pair_bytes(int tile_n)
{
    return tile_n * 8 + 32;
}

/* After the stages come every block's partial sums for the owned pairs, then 16 bytes of statistics a token. */
GW_INLINE int gw_sm90_split_shared_bytes(gw_tactic tactic, bool fp32)
{
    int pairs = gw_sm90_split_owned_pairs(tactic.tile_m, tactic.cluster);
    return GW_SM90_HEADER_BYTES + tactic.stages * gw_sm90_split_stage_bytes(tactic.tile_m, tactic.tile_n, fp32) +
           pairs * (tactic.cluster * gw_sm90_split_pair_bytes(tactic.tile_n) + 2 * 16);
}

/* The most warps that may divide k, given the registers that a thread needs for the tile. */
#define GW_SM90_RESIDENT_WARP_LIMIT(tile_n, stages) ((tile_n) * (stages) > 64 ? 8 : 12)

GW_INLINE int64_t gw_sm90_resident_warps(gw_tactic tactic, int64_t k)
{
    return gw_ceil_div(2 * k, (int64_t)tactic.stages * GW_SM90_SLAB_BYTES);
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
