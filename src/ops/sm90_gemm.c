/* Which GEMMs the Hopper kernels take, and what each way of tiling them is expected to cost. */
#include "ops/sm90_rows.h"
#include "problem/sm90_shapes.h"

#include <math.h>

enum { MAX_CLUSTER = 8, SHARED_BYTES_RESERVED_A_BLOCK = 1024 };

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
    if (gemm->y.dtype != gemm->x.dtype)
        return "writes only the operands' type";
    if (gemm->w_layout != GW_WEIGHT_ROWS)
        return "needs weights in rows";
    if (gemm->m == 0 || gemm->n == 0 || gemm->k == 0)
        return "needs a product that is not empty";
    if (gemm->m > 4000000 || gemm->n > 4000000 || gemm->k > 4000000)
        return "takes sizes of at most 4,000,000";
    if (!rows_aligned(gemm->x) || !rows_aligned(gemm->w) || !rows_aligned(gemm->y) ||
        (gemm->residual.data && !rows_aligned(gemm->residual)))
        return "needs rows that start on multiples of 16 bytes";
    if (gemm->n % 2 != 0)
        return "needs an even n";
    return NULL;
}

const char *gw_sm90_dense_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_gemm_problem *gemm = &problem->gemm;
    const char *reason = any_declines(device, gemm, false);
    if (reason)
        return reason;
    if (gemm->n % GW_SM90_DENSE_CHUNK != 0)
        return "needs n to be a multiple of 32";
    if (gemm->activation == GW_SILU || gemm->activation == GW_TANH || gemm->activation == GW_SIGMOID)
        return "applies no activation but GELU and ReLU";
    if (gemm->activation != GW_IDENTITY && (gemm->residual.data || gemm->y_moments))
        return "takes neither a residual nor moments after an activation";
    return NULL;
}

const char *gw_sm90_split_declines(const gw_device *device, const gw_problem *problem)
{
    return any_declines(device, &problem->gemm, false);
}

const char *gw_sm90_tf32x3_declines(const gw_device *device, const gw_problem *problem)
{
    return any_declines(device, &problem->gemm, true);
}

static int64_t slabs_of(const gw_gemm_problem *gemm)
{
    return gw_ceil_div(gemm->k * gw_dtype_size(gemm->x.dtype), GW_SM90_SLAB_BYTES);
}

static float dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    int64_t tiles = gw_ceil_div(gemm->m, tactic.tile_m) * gw_ceil_div(gemm->n, tactic.tile_n);
    float waves = (float)gw_ceil_div(tiles, device->processors);
    float slab = fmaxf(4.4F * (float)tactic.tile_n, 2.8F * (float)(tactic.tile_n + tactic.tile_m));
    return 3.0F + (waves * (float)slabs_of(gemm) * slab + 8.0F * (float)tactic.tile_n) / 1700.0F + 0.1F * (float)tactic.cluster;
}

int gw_sm90_dense_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
#define TILE(n) n,
    static const int widths[] = {GW_SM90_DENSE_TILES(TILE)};
#undef TILE
    const gw_gemm_problem *gemm = &problem->gemm;
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(widths); i++) {
        for (int cluster = 1; cluster <= 4; cluster *= 2) {
            if (gw_ceil_div(gemm->n, widths[i]) % cluster != 0)
                continue;
            gw_tactic tactic = {GW_SM90_DENSE_ROWS, widths[i], cluster, GW_SM90_MAX_STAGES};
            while (gw_sm90_dense_shared_bytes(tactic) > device->max_shared_bytes)
                tactic.stages--;
            out[count++] = (gw_candidate){tactic, dense_estimate(device, gemm, tactic)};
        }
    }
    return count;
}

static float split_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    bool fp32 = gemm->x.dtype == GW_F32;
    int64_t blocks = gw_ceil_div(gemm->m, tactic.tile_m) * gw_ceil_div(gemm->n, tactic.tile_n) * tactic.cluster;
    float waves = (float)gw_ceil_div(blocks, device->processors);
    float area = (float)(tactic.tile_m * tactic.tile_n);
    float slab = fmaxf(area * (fp32 ? 0.11F : 0.035F), 2.8F * (float)(tactic.tile_n + tactic.tile_m));
    float finish = area * (tactic.cluster > 1 ? 0.2F : 0.12F) + (tactic.cluster > 1 ? 400.0F : 0.0F);
    float slabs = (float)gw_ceil_div(slabs_of(gemm), tactic.cluster);
    return 1.0F + waves * (900.0F + slabs * slab + finish) / 1700.0F + 0.002F * (float)tactic.stages;
}

/* The deepest ring that fits in `bytes`, or that holds all of a block's slabs; 0 if none is deep enough. */
static int split_stages(const gw_gemm_problem *gemm, gw_tactic tactic, int bytes)
{
    int64_t slabs = gw_ceil_div(slabs_of(gemm), tactic.cluster);
    for (tactic.stages = (int)gw_min(slabs, GW_SM90_MAX_STAGES); tactic.stages >= gw_min(slabs, 3); tactic.stages--)
        if (gw_sm90_split_shared_bytes(tactic, gemm->x.dtype == GW_F32) <= bytes)
            return tactic.stages;
    return 0;
}

static int split_tactics(const gw_device *device, const gw_gemm_problem *gemm, const gw_tactic *tiles,
                         size_t tile_count, gw_candidate *out)
{
    static const int clusters[] = {1, 2, 3, 4, 6, MAX_CLUSTER};
    /* A block that takes half of a multiprocessor lets the next kernel load its weights beside it. */
    int half = (device->max_shared_bytes - SHARED_BYTES_RESERVED_A_BLOCK) / 2;
    int count = 0;
    for (size_t i = 0; i < tile_count; i++) {
        gw_tactic tactic = tiles[i];
        int64_t row_tiles = gw_ceil_div(gemm->m, tactic.tile_m);
        int64_t output_tiles = row_tiles * gw_ceil_div(gemm->n, tactic.tile_n);
        bool is_mostly_padding = i > 0 && tactic.tile_m >= 2 * gemm->m;
        bool is_too_small = tactic.tile_m < 64 && row_tiles > 16;
        if (is_mostly_padding || is_too_small)
            continue;
        for (size_t c = 0; c < GW_COUNT(clusters); c++) {
            tactic.cluster = clusters[c];
            if (c > 0 && (tactic.cluster > slabs_of(gemm) || output_tiles * tactic.cluster > 3LL * device->processors))
                break;
            int shallow = split_stages(gemm, tactic, half);
            int deep = split_stages(gemm, tactic, device->max_shared_bytes);
            int depths[] = {shallow, deep > shallow ? deep : 0};
            for (size_t d = 0; d < GW_COUNT(depths); d++) {
                tactic.stages = depths[d];
                if (tactic.stages > 0)
                    out[count++] = (gw_candidate){tactic, split_estimate(device, gemm, tactic)};
            }
        }
    }
    return count;
}

#define TILE(m, n) {.tile_m = (m), .tile_n = (n)},

int gw_sm90_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    static const gw_tactic tiles[] = {GW_SM90_SPLIT_TILES(TILE)};
    return split_tactics(device, &problem->gemm, tiles, GW_COUNT(tiles), out);
}

int gw_sm90_tf32x3_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    static const gw_tactic tiles[] = {GW_SM90_TF32X3_TILES(TILE)};
    return split_tactics(device, &problem->gemm, tiles, GW_COUNT(tiles), out);
}
