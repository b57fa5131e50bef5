/* The tiles of the Hopper kernels and the shared memory that they take: what kernel choice and kernels agree on. */
#pragma once

#include "problem/problem.h"

enum {
    GW_SM90_SLAB_BYTES = 128,    /* of each operand row in one stage: the width of the largest swizzle */
    GW_SM90_MAX_STAGES = 16,
    GW_SM90_HEADER_BYTES = 1024, /* barriers; keeps the tiles on the swizzle's period */
    GW_SM90_DENSE_ROWS = 128,
    GW_SM90_DENSE_CHUNK = 32 /* columns that a quad of threads finishes at a time */
};

/* X(tile_n) */
#define GW_SM90_DENSE_TILES(X) X(64) X(96) X(128) X(160) X(192) X(256)
/* X(tile_m, tile_n) */
#define GW_SM90_SPLIT_TILES(X) X(8, 64) X(16, 64) X(32, 64) X(64, 64) X(96, 64) X(128, 64) X(32, 128) X(64, 128) X(96, 128) X(128, 128) X(64, 192)
#define GW_SM90_TF32X3_TILES(X) X(16, 64) X(32, 64) X(64, 64) X(64, 128) X(96, 128)
/* X(queries, keys) */
#define GW_SM90_ATTENTION_TILES(X) X(64, 64) X(64, 128) X(128, 64) X(128, 128)

/* Warpgroups can take a tile each if its sums, and any residual, fit one group's registers. */
#define GW_SM90_DENSE_CAN_TAKE_TURNS(tile_n, with_residual) ((tile_n) <= ((with_residual) ? 128 : 192))

GW_INLINE int gw_sm90_dense_stage_bytes(int tile_n)
{
    return (GW_SM90_DENSE_ROWS + tile_n) * GW_SM90_SLAB_BYTES;
}

/* After the stages, each of the two multiplying warpgroups has a bias and a gain for its tile. */
GW_INLINE int gw_sm90_dense_shared_bytes(gw_tactic tactic)
{
    return GW_SM90_HEADER_BYTES + tactic.stages * gw_sm90_dense_stage_bytes(tactic.tile_n) + 2 * 2 * 4 * tactic.tile_n;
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

GW_INLINE int gw_sm90_attention_shared_bytes(gw_tactic tactic, int head_size)
{
    return GW_SM90_HEADER_BYTES + (tactic.tile_m + 2 * tactic.stages * tactic.tile_n) * head_size * 2;
}

/* The clusters that run at once at one block a multiprocessor. A cluster stays inside a group of at most 18
 * multiprocessors, whose sizes vary from chip to chip, so clusters of more than two leave some idle. */
GW_INLINE int gw_sm90_resident_clusters(const gw_device *device, int cluster)
{
    return (int)gw_max(1, (cluster <= 2 ? device->processors : device->processors * 10 / 11) / cluster);
}
