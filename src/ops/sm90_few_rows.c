/* Which GEMMs the Hopper kernels for few rows, and for FP32, take, and the ways in which each can tile them. */
#include "ops/sm90_estimates.h"
#include "ops/sm90_few_rows_estimates.h"
#include "ops/sm90_rows.h"

#define TILE(m, n) {.tile_m = (m), .tile_n = (n), .cluster = 1},
#define TILE_WITH_STAGES(m, n, slabs) {.tile_m = (m), .tile_n = (n), .cluster = 1, .stages = (slabs)},
static const gw_tactic resident_tiles[] = {GW_SM90_RESIDENT_TILES(TILE_WITH_STAGES)};
static const gw_tactic split_tiles[] = {GW_SM90_SPLIT_TILES(TILE)};
static const gw_tactic tf32x3_tiles[] = {GW_SM90_TF32X3_TILES(TILE)};
static const int cluster_sizes[] = {1, 2, 3, 4, 5, 6, 8};

/* Fewer stages than this cannot cover a load's latency. */
enum { FEWEST_STAGES = 3 };

/* The kernels count a row's bytes in 32 bits. */
enum { STRIDE_LIMIT = 1 << 30 };

static const char *any_declines(const gw_device *device, const gw_gemm_problem *gemm)
{
    const char *reason = gw_sm90_operands_decline(device, gemm);
    if (reason)
        return reason;
    if (gemm->y.stride >= STRIDE_LIMIT || gemm->residual.stride >= STRIDE_LIMIT)
        return "takes strides below 2^30";
    if (!gw_sm90_pairs_are_aligned(gemm) && (gemm->residual.data || gemm->y_moments))
        return "takes a residual or moments only with an even n, even strides and rows aligned to two elements";
    return NULL;
}

static bool resident_tile_fits(const gw_gemm_problem *gemm, gw_tactic tile)
{
    /* A row's moments are summed across a power of two of lanes. */
    bool can_sum_rows = (tile.tile_n & (tile.tile_n - 1)) == 0;
    return gw_sm90_resident_warps(tile, gemm->k) <= GW_SM90_RESIDENT_WARP_LIMIT(tile.tile_n, tile.stages) &&
           (can_sum_rows || !gemm->y_moments);
}

const char *gw_sm90_resident_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_gemm_problem *gemm = &problem->gemm;
    const char *reason = any_declines(device, gemm);
    if (reason)
        return reason;
    if (gemm->y.dtype == GW_F32)
        return "writes only fp16 and bf16";
    if (!gw_sm90_pairs_are_aligned(gemm))
        return "needs an even n, even strides and rows of y that start on multiples of 4 bytes";
    if (gemm->k * gw_dtype_size(gemm->w.dtype) % GW_SM90_SLAB_BYTES != 0 ||
        !resident_tile_fits(gemm, resident_tiles[GW_COUNT(resident_tiles) - 1]))
        return "needs k to be a multiple of 64 (128 for e4m3), and at most 3072";
    return gemm->m > 128 ? "is for at most 128 rows" : NULL;
}

const char *gw_sm90_split_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = any_declines(device, &problem->gemm);
    return !reason && problem->gemm.x.dtype == GW_F32 ? "needs fp16, bf16 or e4m3 operands" : reason;
}

const char *gw_sm90_tf32x3_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = any_declines(device, &problem->gemm);
    return !reason && problem->gemm.w.dtype != GW_F32 ? "needs fp32 operands" : reason;
}

int gw_sm90_resident_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(resident_tiles); i++)
        if (resident_tile_fits(&problem->gemm, resident_tiles[i]))
            out[count++] =
                (gw_candidate){resident_tiles[i], gw_sm90_resident_estimate(device, &problem->gemm, resident_tiles[i])};
    return count;
}

/* The deepest ring that fits in `bytes` and that a block can use; 0 if none is deep enough. */
static int stages_within(const gw_gemm_problem *gemm, gw_tactic tactic, int bytes)
{
    int64_t useful = gw_ceil_div(gw_sm90_split_slabs(gemm), tactic.cluster);
    for (tactic.stages = (int)gw_min(useful, GW_SM90_MAX_STAGES); tactic.stages >= gw_min(useful, FEWEST_STAGES);
         tactic.stages--)
        if (gw_sm90_split_layout_of(gemm, tactic).bytes <= bytes)
            return tactic.stages;
    return 0;
}

static bool is_on_offer(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    bool is_mostly_padding = tactic.tile_m > (gemm->x.dtype == GW_F32 ? 16 : 8) && tactic.tile_m >= 2 * gemm->m;
    bool is_too_small = tactic.tile_m < 64 && gemm->m > 16LL * tactic.tile_m;
    bool divides_in_vain =
        tactic.cluster > 1 && (tactic.cluster > gw_sm90_split_slabs(gemm) ||
                               gw_sm90_tiles(gemm, tactic) * tactic.cluster > 3LL * device->processors);
    bool is_for_streaming = tactic.cluster == 5 || (tactic.tile_m <= 16 && tactic.tile_n > 64);
    if (is_for_streaming && !gw_sm90_streams_weights(gemm))
        return false;
    return !is_mostly_padding && !is_too_small && !divides_in_vain;
}

/* Each tile and cluster comes with the deepest rings that take a third, a half and all of a multiprocessor. The smaller
 * ones let the next kernels load their weights beside it. */
static int ring_tactics(const gw_device *device, const gw_gemm_problem *gemm, const gw_tactic *tiles, size_t tile_count,
                        gw_candidate *out)
{
    int count = 0;
    for (size_t i = 0; i < tile_count * GW_COUNT(cluster_sizes); i++) {
        gw_tactic tactic = tiles[i / GW_COUNT(cluster_sizes)];
        tactic.cluster = cluster_sizes[i % GW_COUNT(cluster_sizes)];
        if (!is_on_offer(device, gemm, tactic))
            continue;
        const bool fills_registers = gemm->x.dtype == GW_F32 && tactic.tile_n > 64;
        for (int blocks = gw_sm90_streams_weights(gemm) ? 3 : fills_registers ? 1 : 2; blocks > 0; blocks--) {
            int stages = stages_within(gemm, tactic, gw_sm90_shared_bytes_of_each(device, blocks));
            if (stages <= tactic.stages)
                continue;
            tactic.stages = stages;
            gw_sm90_split_choose_ratios(gemm, &tactic);
            out[count++] = (gw_candidate){tactic, gw_sm90_split_estimate(device, gemm, tactic)};
        }
    }
    return count;
}

int gw_sm90_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return ring_tactics(device, &problem->gemm, split_tiles, GW_COUNT(split_tiles), out);
}

int gw_sm90_tf32x3_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return ring_tactics(device, &problem->gemm, tf32x3_tiles, GW_COUNT(tf32x3_tiles), out);
}
