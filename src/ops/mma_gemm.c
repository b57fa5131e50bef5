/* The estimates count a multiprocessor's work in clocks, with coefficients from an H100: no other GPU has timed them.
 */
#include "ops/mma_gemm.h"

#include "ops/gemm.h"
#include "ops/rows.h"
#include "problem/alignment.h"
#include "problem/mma_gemm_shapes.h"

#include <math.h>

/* Keeps tiles, and the bytes of a row, within 31 bits. */
enum { SIZE_LIMIT = 1 << 26, TILE_LIMIT = 1 << 30 };
enum { MOST_SPLIT_ROWS = 512 };

static int64_t tiles_of(const gw_gemm_problem *gemm, int side)
{
    return gw_ceil_div(gemm->m, side) * gw_ceil_div(gemm->n, side);
}

const char *gw_mma_dense_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_gemm_problem *gemm = &problem->gemm;
    const char *reason = gw_needs_gpu(device, problem);
    if (reason)
        return reason;
    if (device->sm < 80 && (gemm->x.dtype == GW_BF16 || gemm->x.dtype == GW_F32))
        return "needs compute capability 8.0 for bf16 and fp32";
    if (gemm->x.dtype == GW_F32 && gemm->w.dtype != GW_F32)
        return "needs fp32 weights for fp32 x";
    if (gemm->w_layout != GW_WEIGHT_ROWS)
        return "needs weights in rows";
    if (gw_gemm_uses_moments(gemm))
        return "takes no row moments";
    if (!gw_rows_are_aligned(gemm->x) || !gw_rows_are_aligned(gemm->w) ||
        gemm->k * gw_dtype_size(gemm->w.dtype) % 16 != 0)
        return "needs rows that start and end on multiples of 16 bytes";
    if (gw_max(gemm->k, gw_max(gemm->m, gemm->n)) > SIZE_LIMIT || tiles_of(gemm, GW_MMA_SMALL_TILE) > TILE_LIMIT)
        return "takes sizes of at most 2^26, and 2^30 tiles";
    return NULL;
}

const char *gw_mma_split_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = gw_mma_dense_declines(device, problem);
    return !reason && problem->gemm.m > MOST_SPLIT_ROWS ? "is for at most 512 rows" : reason;
}

static double slabs_of(const gw_gemm_problem *gemm)
{
    return (double)gw_ceil_div(gemm->k * gw_dtype_size(gemm->x.dtype), GW_MMA_SLAB_BYTES);
}

/* A slab's products, beside those of 16-bit operands. */
static double effort_of(const gw_gemm_problem *gemm)
{
    return gemm->x.dtype == GW_F32 ? 2.5 : gemm->x.dtype == GW_E4M3 ? 1.5 : 1;
}

/* The factor ranks these rows after Hopper's own, wherever one of those accepts. */
static gw_candidate candidate(int side, int stages, double clocks)
{
    return (gw_candidate){{.tile_m = side, .tile_n = side, .stages = stages}, (float)(4 * clocks / 1800)};
}

int gw_mma_dense_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    static const int sides[] = {GW_MMA_SMALL_TILE, GW_MMA_LARGE_TILE};
    const gw_gemm_problem *gemm = &problem->gemm;
    for (size_t i = 0; i < GW_COUNT(sides); i++) {
        const double side = sides[i], turns = (double)gw_ceil_div(tiles_of(gemm, sides[i]), device->processors);
        const double slab = effort_of(gemm) * side * side / 24 + side;
        out[i] = candidate(sides[i], device->sm < 80 ? 2 : GW_MMA_MAX_STAGES,
                           7600 + slabs_of(gemm) * (185 * effort_of(gemm) + turns * slab) + turns * side * side / 6);
        /* Two blocks share a multiprocessor, so that one's products cover the other's waits. */
        while (out[i].tactic.stages > 2 &&
               2 * gw_mma_gemm_shared_bytes(gemm, out[i].tactic) > device->max_shared_bytes - 1024)
            out[i].tactic.stages--;
    }
    return GW_COUNT(sides);
}

int gw_mma_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    static const int sides[] = {GW_MMA_SMALL_SPLIT_TILE, GW_MMA_LARGE_SPLIT_TILE};
    const gw_gemm_problem *gemm = &problem->gemm;
    const double w_size = gw_dtype_size(gemm->w.dtype);
    for (size_t i = 0; i < GW_COUNT(sides); i++) {
        const double side = sides[i], turns = (double)gw_ceil_div(tiles_of(gemm, sides[i]), device->processors);
        const double rows_read = side * w_size / gw_dtype_size(gemm->x.dtype) + fmin(side, (double)gemm->m);
        const double slab = 1.65 * rows_read + effort_of(gemm) * side * side / 21;
        const double streaming = (double)gemm->n * (double)gemm->k * w_size / 2900;
        out[i] = candidate(sides[i], 0, 3000 + slabs_of(gemm) * (32 + turns * slab) + turns * 1850 + streaming);
    }
    return GW_COUNT(sides);
}
