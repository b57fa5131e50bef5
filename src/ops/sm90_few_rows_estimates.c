/* Two families of estimates, each fitted on an H100 so as to rank tactics.
 *
 * Where few rows stream large or e4m3 weights, they follow chains of one GEMM with cold weights of 1 to 235 MB. A call
 * takes about the longer of two times: memory's, and that of the steps which wait for each other. The others follow
 * whole BERT models, like the dense kernel's. */
#include "ops/sm90_few_rows_estimates.h"

#include "ops/rows.h"
#include "ops/sm90_estimates.h"

#include <math.h>

static const double megabytes_a_microsecond = 3.1;

/* Beyond this, prefetched weights of two kernels push each other out of the L2. */
static const double most_prefetched_megabytes = 20;

static double weight_megabytes(const gw_gemm_problem *gemm)
{
    return 1e-6 * (double)gemm->n * (double)gemm->k * gw_dtype_size(gemm->w.dtype);
}

/* What all blocks read of an operand, each `rows` of it. */
static double read_megabytes(const gw_gemm_problem *gemm, gw_tactic tactic, int rows, gw_dtype dtype)
{
    return 1e-6 * (double)gw_sm90_tiles(gemm, tactic) * rows * (double)gemm->k * gw_dtype_size(dtype);
}

static double all_read_megabytes(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return read_megabytes(gemm, tactic, tactic.tile_m, gemm->x.dtype) +
           read_megabytes(gemm, tactic, tactic.tile_n, gemm->w.dtype);
}

static double with_streaming(const gw_gemm_problem *gemm, gw_tactic tactic, double dependent_steps)
{
    const double streaming = weight_megabytes(gemm) / megabytes_a_microsecond +
                             0.055 * fmin(read_megabytes(gemm, tactic, tactic.tile_m, gemm->x.dtype), 40);
    return pow(pow(dependent_steps, 4) + pow(streaming, 4), 0.25);
}

/* The part of the GPU that the grid takes. What it leaves, the next kernels can fill with their weights. */
static double share_of_gpu(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, int shared_bytes,
                           int64_t registers)
{
    const int64_t together = gw_blocks_together(device, 65536 / registers, shared_bytes);
    return (double)gw_sm90_tiles(gemm, tactic) / (double)(together * gw_sm90_resident_clusters(device, tactic.cluster));
}

float gw_sm90_resident_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    if (!gw_sm90_streams_weights(gemm)) {
        const double waves = (double)gw_ceil_div(gw_sm90_tiles(gemm, tactic), device->processors);
        const double x_bytes = 2.0 * tactic.tile_m * (double)gemm->k;
        return (float)((3360 + waves * x_bytes / 684 + 1e6 * all_read_megabytes(gemm, tactic) / 2570) / 1800);
    }
    const int64_t multiplying = gw_sm90_resident_warps(tactic, gemm->k);
    const int64_t warps = gw_max(multiplying, tactic.tile_m * tactic.tile_n / 128) + tactic.tile_m / 8;
    const int64_t shared_bytes =
        GW_SM90_HEADER_BYTES + multiplying * tactic.stages * gw_max(tactic.tile_m, tactic.tile_n) * GW_SM90_SLAB_BYTES;
    const double share =
        share_of_gpu(device, gemm, tactic, (int)shared_bytes, 32 * warps * (48 + tactic.tile_n * tactic.stages));
    const double steps = 1.3 + 0.14 * all_read_megabytes(gemm, tactic) + 0.1 * share + 2.3 * fmax(0, share - 1);
    return (float)(GW_SM90_ESTIMATE_SCALE * with_streaming(gemm, tactic, steps));
}

static double slabs_a_block(const gw_gemm_problem *gemm, gw_tactic tactic)
{
    return (double)gw_ceil_div(gw_sm90_split_slabs(gemm), tactic.cluster);
}

/* `share` is share_of_gpu(), and `sending` the cost of finishing and exchanging sums, as a part of the split kernel's.
 */
static double ring_microseconds(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, double share,
                                double slab, double sending)
{
    const double slabs = slabs_a_block(gemm, tactic), area = tactic.tile_m * tactic.tile_n / 4096.0;
    const double megabytes = weight_megabytes(gemm), laps = fmax(0, slabs / tactic.stages - 1);
    const double sums = area / tactic.cluster + (tactic.cluster > 1 ? 1.1 * area + 0.058 * tactic.cluster : 0);
    const double late_loads =
        laps * (tactic.prefetch_ratio > 0 ? 1 : 0.26) + 0.044 * (all_read_megabytes(gemm, tactic) - megabytes);
    const double late_start = 0.22 * fmax(0, share - 0.42) * (1 + 2.1 * fmin(megabytes, 15));
    const double blocks = fmin((double)(gw_sm90_tiles(gemm, tactic) * tactic.cluster) / device->processors, 3);
    /* A block streams at most 48 KB a microsecond, so it takes half of an H100 to keep its memory busy. */
    const double starving =
        laps > 0 ? fmax(0, 1 / (0.048 * blocks * device->processors) - 1 / megabytes_a_microsecond) : 0;
    return megabytes * starving +
           with_streaming(gemm, tactic, 1.3 + slabs * slab + sending * sums + late_loads + late_start) + 0.14 * blocks +
           (laps > 0 ? 0.13 * fmin(megabytes, 40) / tactic.stages : 0);
}

static double streaming_microseconds(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    const int64_t registers = (int64_t)GW_SM90_SPLIT_REGISTERS(tactic.tile_m, tactic.tile_n) * (2 * tactic.tile_n + 64);
    const double share = share_of_gpu(device, gemm, tactic, gw_sm90_split_layout_of(gemm, tactic).bytes, registers);
    const double widening = gemm->x.dtype == gemm->w.dtype ? 0 : 0.14 + 0.15 * tactic.tile_m * tactic.tile_n / 4096;
    return ring_microseconds(device, gemm, tactic, share, 0.055 + widening, 1);
}

float gw_sm90_dense_streaming_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic,
                                       bool divides_k)
{
    const int together = gw_sm90_dense_leaves_room(device, tactic, divides_k) ? 2 : 1;
    const double sharing = !divides_k && tactic.cluster > 1 ? 0.17 * tactic.cluster / 2 : 0;
    tactic.cluster = divides_k ? tactic.cluster : 1;
    const double share =
        (double)gw_sm90_tiles(gemm, tactic) / (together * gw_sm90_resident_clusters(device, tactic.cluster));
    const double width = tactic.tile_n / 64.0, slab = 0.055 + 0.027 * width + 0.3 * fmax(0, width - 1);
    const double ring = ring_microseconds(device, gemm, tactic, share, slab, 0.5);
    /* Tiles of 128 rows are half padding, and were not part of the fit. */
    return (float)(GW_SM90_ESTIMATE_SCALE * (ring + sharing + 0.0075 * weight_megabytes(gemm)) * tactic.tile_m / 64);
}

/* Between a decoder's attentions, a layer of 16-bit weights that the L2 can hold is faster than chains show if its
 * blocks are wide, and take at most half of each multiprocessor. */
static bool suits_a_decoder(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    const int64_t blocks = gw_sm90_tiles(gemm, tactic) * tactic.cluster;
    return gemm->w.dtype != GW_E4M3 && weight_megabytes(gemm) <= most_prefetched_megabytes && tactic.tile_m == 8 &&
           tactic.tile_n == 128 && blocks <= device->processors && 3 * blocks > 2LL * device->processors &&
           gw_sm90_split_layout_of(gemm, tactic).bytes <= gw_sm90_half_shared_bytes(device);
}

static double clocks_in_a_model(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    const double waves =
        (double)gw_ceil_div(gw_sm90_tiles(gemm, tactic), gw_sm90_resident_clusters(device, tactic.cluster));
    const double slabs = slabs_a_block(gemm, tactic), area = tactic.tile_m * tactic.tile_n;
    const double bytes = 1e6 * all_read_megabytes(gemm, tactic);
    if (gemm->x.dtype != GW_F32)
        return 4610 + waves * (slabs * area / (gemm->x.dtype == gemm->w.dtype ? 32 : 8) + 1.02 * area) + bytes / 4250;

    const bool fits_twice =
        tactic.tile_n == 64 && gw_sm90_split_layout_of(gemm, tactic).bytes <= gw_sm90_half_shared_bytes(device);
    /* One warpgroup cannot keep the tensor cores busy, which shows once the rows fill several tiles. */
    const double per_element = tactic.tile_n == 64 && gemm->m > 64 ? 0.12 : 0.0654;
    const double block = slabs * (407 + per_element * area) + 1.04 * area + (tactic.cluster > 1 ? 647 : 0);
    return 1990 + (1 + (waves - 1) * (fits_twice ? 0.887 : 1)) * block + bytes / 7000;
}

float gw_sm90_split_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic)
{
    if (!gw_sm90_streams_weights(gemm))
        return (float)(clocks_in_a_model(device, gemm, tactic) / 1800);
    const double streaming = GW_SM90_ESTIMATE_SCALE * streaming_microseconds(device, gemm, tactic) *
                             (suits_a_decoder(device, gemm, tactic) ? 0.85 : 1);
    return (float)(gemm->m <= 64 ? streaming : fmax(streaming, clocks_in_a_model(device, gemm, tactic) / 1800));
}

/* Memory serves requests in order, so the next kernel is best admitted as the last weights are asked for. Prefetching
 * asks for them early, but they then cross from the L2 twice, which wide tiles of x cannot afford. */
void gw_sm90_split_choose_ratios(const gw_gemm_problem *gemm, gw_tactic *tactic)
{
    const int x_rows = tactic->tile_m * gw_dtype_size(gemm->x.dtype) / gw_dtype_size(gemm->w.dtype);
    const bool wraps = tactic->stages < slabs_a_block(gemm, *tactic);
    const bool is_long = weight_megabytes(gemm) > 100; /* so that the next kernel's blocks fill the last wave */
    const bool prefetches = wraps && x_rows <= 32 && weight_megabytes(gemm) <= most_prefetched_megabytes;
    /* Blocks with e4m3 tokens are small, and their loads are paced, so the next kernel can start sooner. */
    const bool has_e4m3_tokens = gemm->x.dtype == GW_E4M3, is_smallest = has_e4m3_tokens && tactic->tile_m <= 16;
    tactic->prefetch_ratio = -1;
    if (gemm->x.dtype == GW_F32) {
        tactic->overlap_ratio = 0;
    } else if (prefetches) {
        tactic->overlap_ratio = is_smallest ? 0 : has_e4m3_tokens ? 0.5F : 0.9F;
        tactic->prefetch_ratio = is_smallest ? 0.5F : 1;
    } else if (wraps) {
        tactic->overlap_ratio = is_long ? 0.5F : 1;
    } else {
        tactic->overlap_ratio = is_smallest ? 0 : 0.5F;
    }
}
