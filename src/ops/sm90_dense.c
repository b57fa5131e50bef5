/* Which GEMMs the dense Hopper kernel takes, and the ways in which it can tile them. */
#include "ops/sm90_estimates.h"
#include "ops/sm90_few_rows_estimates.h"
#include "ops/sm90_rows.h"

#define TILE(m, n) {.tile_m = (m), .tile_n = (n), .cluster = 1},
static const gw_tactic tiles[] = {GW_SM90_DENSE_TILES(TILE)};
static const int cluster_sizes[] = {1, 2, 3, 4, 6, 8};

/* Fewer stages than this cannot cover a load's latency, nor hold a residual beside a slab. */
enum { FEWEST_STAGES = 3 };

/* The kernel's division is exact below this many tiles. */
enum { TILE_LIMIT = 1 << 20 };

const char *gw_sm90_operands_decline(const gw_device *device, const gw_gemm_problem *gemm)
{
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
#ifdef GW_WITHOUT_HOPPER
    return "is not in this build"; /* said here too, so that models fold no norms for it */
#endif
    if (gemm->w_layout != GW_WEIGHT_ROWS)
        return "needs weights in rows";
    if (gemm->m > 4000000 || gemm->n > 4000000 || gemm->k > 4000000)
        return "takes sizes of at most 4,000,000";
    if (!gw_rows_are_aligned(gemm->x) || !gw_rows_are_aligned(gemm->w))
        return "needs rows that start on multiples of 16 bytes";
    return NULL;
}

const char *gw_sm90_dense_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_gemm_problem *gemm = &problem->gemm;
    const char *reason = gw_sm90_operands_decline(device, gemm);
    if (reason)
        return reason;
    if (gemm->x.dtype == GW_F32)
        return "needs fp16, bf16 or e4m3 operands";
    return gw_sm90_tiles(gemm, tiles[GW_COUNT(tiles) - 1]) >= TILE_LIMIT ? "takes fewer than 2^20 tiles" : NULL;
}

const char *gw_sm90_dense_split_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = gw_sm90_dense_declines(device, problem);
    if (reason)
        return reason;
    if (gw_sm90_slabs(&problem->gemm) < 2)
        return "needs rows of more than 128 bytes to divide";
    if (gw_ceil_div(problem->gemm.m, 128) * gw_ceil_div(problem->gemm.n, 128) > device->processors)
        return "is for products with fewer tiles than multiprocessors";
    return NULL;
}

size_t gw_sm90_dense_workspace(const gw_device *device, const gw_problem *problem)
{
    (void)device;
    const gw_gemm_problem *gemm = &problem->gemm;
    return gemm->w.dtype == gemm->x.dtype ? 0 : (size_t)(gemm->n * gw_round_up(gemm->k, 8) * 2);
}

/* The deepest ring that fits in `bytes` and that a block can use; 0 if none is deep enough. */
static int stages_within(const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k, int bytes)
{
    int64_t slabs = gw_ceil_div(gw_sm90_slabs(gemm), divides_k ? tactic.cluster : 1);
    int64_t useful = gw_max(FEWEST_STAGES, slabs + (gemm->residual.data != NULL));
    for (tactic.stages = (int)gw_min(useful, GW_SM90_MAX_STAGES); tactic.stages >= FEWEST_STAGES; tactic.stages--)
        if (gw_sm90_dense_shared_bytes(tactic, divides_k) <= bytes)
            return tactic.stages;
    return 0;
}

static bool is_on_offer(const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    if (gw_sm90_dense_promotes(gemm) && !GW_SM90_DENSE_CAN_PROMOTE(tactic.tile_m, tactic.tile_n))
        return false;
    if (divides_k)
        return tactic.cluster > 1 && tactic.cluster <= gw_sm90_slabs(gemm) && GW_SM90_DENSE_CAN_DIVIDE_K(tactic.tile_n);
    return tactic.cluster <= 4 && tactic.tile_m % tactic.cluster == 0 &&
           gw_ceil_div(gemm->n, tactic.tile_n) % tactic.cluster == 0 && gw_sm90_tiles(gemm, tactic) < TILE_LIMIT;
}

/* Each tile and cluster comes with the deepest ring and, where that differs, one that takes half of a multiprocessor,
 * which lets the next kernel load its weights beside it. With many rows, no ratio measured faster than 0. */
static int list_tactics(const gw_device *device, const gw_gemm_problem *gemm, bool divides_k, gw_candidate *out)
{
    const bool streams = gemm->m <= 64 && gemm->w.dtype == gemm->x.dtype && gw_sm90_streams_weights(gemm);
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(tiles) * GW_COUNT(cluster_sizes); i++) {
        gw_tactic tactic = tiles[i / GW_COUNT(cluster_sizes)];
        tactic.cluster = cluster_sizes[i % GW_COUNT(cluster_sizes)];
        tactic.overlap_ratio = streams ? 0.5F : 0;
        if (!is_on_offer(gemm, tactic, divides_k))
            continue;
        bool is_light = GW_SM90_DENSE_IS_LIGHT(tactic.tile_m, tactic.tile_n);
        int shallow = is_light ? stages_within(gemm, tactic, divides_k, gw_sm90_half_shared_bytes(device)) : 0;
        int deep = stages_within(gemm, tactic, divides_k, device->max_shared_bytes);
        const int depths[] = {shallow, deep > shallow ? deep : 0};
        for (size_t d = 0; d < GW_COUNT(depths); d++) {
            tactic.stages = depths[d];
            if (tactic.stages > 0)
                out[count++] =
                    (gw_candidate){tactic, (streams ? gw_sm90_dense_streaming_estimate
                                                    : gw_sm90_dense_estimate)(device, gemm, tactic, divides_k)};
        }
    }
    return count;
}

int gw_sm90_dense_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return list_tactics(device, &problem->gemm, false, out);
}

int gw_sm90_dense_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    return list_tactics(device, &problem->gemm, true, out);
}
