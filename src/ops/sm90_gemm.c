/* Which GEMMs the Hopper kernels take, and the ways in which each can tile them. */
#include "ops/gemm.h"
#include "ops/sm90_estimates.h"
#include "ops/sm90_rows.h"

#define TILE(m, n) {.tile_m = (m), .tile_n = (n), .cluster = 1},
#define TILE_WITH_STAGES(m, n, slabs) {.tile_m = (m), .tile_n = (n), .cluster = 1, .stages = (slabs)},
static const gw_tactic resident_tiles[] = {GW_SM90_RESIDENT_TILES(TILE_WITH_STAGES)};
static const gw_tactic split_tiles[] = {GW_SM90_SPLIT_TILES(TILE)};
static const gw_tactic tf32x3_tiles[] = {GW_SM90_TF32X3_TILES(TILE)};
static const int cluster_sizes[] = {1, 2, 3, 4, 6, 8};

/* Fewer stages than this cannot cover a load's latency, nor hold a residual beside a slab. */
enum { FEWEST_STAGES = 3 };

/* The dense kernel's division is exact below this many tiles. */
enum { DENSE_TILE_LIMIT = 1 << 20 };

static bool rows_aligned(gw_matrix matrix)
{
    return (uintptr_t)matrix.data % 16 == 0 && matrix.stride * gw_dtype_size(matrix.dtype) % 16 == 0;
}

static const char *any_declines(const gw_device *device, const gw_gemm_problem *gemm, bool fp32)
{
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
    if (fp32 && gemm->x.dtype != GW_F32)
        return "needs fp32 operands";
    if (!fp32 && gemm->x.dtype != GW_F16 && gemm->x.dtype != GW_BF16)
        return "needs fp16 or bf16 operands";
    if (gemm->w.dtype != gemm->x.dtype)
        return "needs weights in the type of x";
    if (gw_gemm_is_scaled(gemm))
        return "takes no scales or alpha";
    if (gemm->overlap_ratio.is_set || gemm->prefetch_ratio.is_set)
        return "takes no overlap or prefetch ratio";
    if (gemm->w_layout != GW_WEIGHT_ROWS)
        return "needs weights in rows";
    if (gemm->m > 4000000 || gemm->n > 4000000 || gemm->k > 4000000)
        return "takes sizes of at most 4,000,000";
    if (!rows_aligned(gemm->x) || !rows_aligned(gemm->w) || !rows_aligned(gemm->y) ||
        (gemm->residual.data && !rows_aligned(gemm->residual)))
        return "needs rows that start on multiples of 16 bytes";
    if (gemm->y.dtype != gemm->x.dtype && (gemm->residual.data || gemm->y_moments))
        return "takes a residual or moments only in the operands' type";
    if (gemm->n % 2 != 0 && (gemm->y.dtype != GW_F32 || gemm->residual.data || gemm->y_moments))
        return "needs an even n, unless it writes plain fp32";
    return NULL;
}

static const char *declines_unless_all_16_bit(const gw_device *device, const gw_gemm_problem *gemm)
{
    const char *reason = any_declines(device, gemm, false);
    return !reason && gemm->y.dtype != gemm->x.dtype ? "writes only the operands' type" : reason;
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
    const char *reason = declines_unless_all_16_bit(device, gemm);
    if (reason)
        return reason;
    if (gemm->k % 64 != 0 || !resident_tile_fits(gemm, resident_tiles[GW_COUNT(resident_tiles) - 1]))
        return "needs k to be a multiple of 64, and at most 3072";
    return gemm->m > 128 ? "is for at most 128 rows" : NULL;
}

const char *gw_sm90_split_declines(const gw_device *device, const gw_problem *problem)
{
    return any_declines(device, &problem->gemm, false);
}

const char *gw_sm90_tf32x3_declines(const gw_device *device, const gw_problem *problem)
{
    return any_declines(device, &problem->gemm, true);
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

typedef enum ring_kernel { DENSE, DENSE_SPLIT, SPLIT } ring_kernel;

/* The deepest ring that fits in `bytes` and that a block can use; 0 if none is deep enough. */
static int stages_within(ring_kernel kernel, const gw_gemm_problem *gemm, gw_tactic tactic, int bytes)
{
    int64_t slabs = gw_ceil_div(gw_sm90_slabs(gemm), kernel == DENSE ? 1 : tactic.cluster);
    int64_t useful = kernel == SPLIT ? slabs : gw_max(FEWEST_STAGES, slabs + (gemm->residual.data != NULL));
    for (tactic.stages = (int)gw_min(useful, GW_SM90_MAX_STAGES); tactic.stages >= gw_min(useful, FEWEST_STAGES);
         tactic.stages--) {
        int needed = kernel == SPLIT ? gw_sm90_split_shared_bytes(tactic, gemm->x.dtype == GW_F32)
                                     : gw_sm90_dense_shared_bytes(tactic, kernel == DENSE_SPLIT);
        if (needed <= bytes)
            return tactic.stages;
    }
    return 0;
}

static bool is_on_offer(ring_kernel kernel, const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    int64_t tiles = gw_sm90_tiles(gemm, tactic);
    switch (kernel) {
    case DENSE:
        return tactic.cluster <= 4 && tactic.tile_m % tactic.cluster == 0 &&
               gw_ceil_div(gemm->n, tactic.tile_n) % tactic.cluster == 0 && tiles < DENSE_TILE_LIMIT;
    case DENSE_SPLIT:
        return tactic.cluster > 1 && tactic.cluster <= gw_sm90_slabs(gemm) && GW_SM90_DENSE_CAN_DIVIDE_K(tactic.tile_n);
    case SPLIT:
        break;
    }
    bool is_mostly_padding = tactic.tile_m > 16 && tactic.tile_m >= 2 * gemm->m;
    bool is_too_small = tactic.tile_m < 64 && gemm->m > 16LL * tactic.tile_m;
    bool divides_in_vain = tactic.cluster > 1 &&
                           (tactic.cluster > gw_sm90_slabs(gemm) || tiles * tactic.cluster > 3LL * device->processors);
    return !is_mostly_padding && !is_too_small && !divides_in_vain;
}

/* Each tile and cluster comes with the deepest ring and, where that differs, one that takes half of a multiprocessor,
 * which lets the next kernel load its weights beside it. */
static int ring_tactics(ring_kernel kernel, const gw_device *device, const gw_gemm_problem *gemm,
                        const gw_tactic *tiles, size_t tile_count, gw_candidate *out)
{
    int count = 0;
    for (size_t i = 0; i < tile_count * GW_COUNT(cluster_sizes); i++) {
        gw_tactic tactic = tiles[i / GW_COUNT(cluster_sizes)];
        tactic.cluster = cluster_sizes[i % GW_COUNT(cluster_sizes)];
        if (!is_on_offer(kernel, device, gemm, tactic))
            continue;
        bool is_light = kernel == SPLIT || GW_SM90_DENSE_IS_LIGHT(tactic.tile_m, tactic.tile_n);
        int shallow = is_light ? stages_within(kernel, gemm, tactic, gw_sm90_half_shared_bytes(device)) : 0;
        int deep = stages_within(kernel, gemm, tactic, device->max_shared_bytes);
        const int depths[] = {shallow, deep > shallow ? deep : 0};
        for (size_t d = 0; d < GW_COUNT(depths); d++) {
            tactic.stages = depths[d];
            if (tactic.stages > 0)
                out[count++] = (gw_candidate){
                    tactic, kernel == SPLIT ? gw_sm90_split_estimate(device, gemm, tactic)
                                            : gw_sm90_dense_estimate(device, gemm, tactic, kernel == DENSE_SPLIT)};
        }
    }
    return count;
}

int gw_sm90_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return ring_tactics(SPLIT, device, &problem->gemm, split_tiles, GW_COUNT(split_tiles), out);
}

int gw_sm90_tf32x3_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return ring_tactics(SPLIT, device, &problem->gemm, tf32x3_tiles, GW_COUNT(tf32x3_tiles), out);
}
