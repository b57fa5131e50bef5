/* The terms follow the kernels' work, in clocks. Their coefficients are fitted so as to rank tactics as whole BERT
 * models of widths 384, 768 and 1024 ran with them on an H100, at 8 to 16,384 tokens. So they include what a tactic
 * costs its neighbours, and they predict the order of tactics far better than their times. */
#include "ops/sm90_estimates.h"

#include <math.h>

static float microseconds(double clocks)
{
    return (float)(clocks / 1800);
}

/* One slab takes the longest of its products, the loop around them, and its loads. */
static double dense_slab(gw_tactic tactic, int sharing, double blocks, bool ring_wraps)
{
    double products = tactic.tile_m * tactic.tile_n / 32.0;
    double into_block = (tactic.tile_m + tactic.tile_n) * GW_SM90_SLAB_BYTES / 124.0;
    double l2_bytes = blocks * ((double)tactic.tile_m / sharing + tactic.tile_n) * GW_SM90_SLAB_BYTES;
    double latency = ring_wraps ? 1500.0 / tactic.stages : 0;
    return fmax(fmax(fmax(products, 144), fmax(into_block, latency)), l2_bytes / 8740) + l2_bytes / 8090;
}

static double dense_epilogue(const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    /* With one warpgroup, no other warp fills the gaps between dependent instructions. */
    bool alone = tactic.tile_m == 64;
    double area = tactic.tile_m * tactic.tile_n;
    double finishing = area * (alone ? 1.6 : 1) * (gemm->activation == GW_IDENTITY ? 0.183 : 0.235);
    return finishing + (divides_k ? 32 + 236.0 * tactic.cluster + 0.0383 * area * (alone ? 2 : 1) : 0);
}

/* With few rows, memory sets the time, and it takes some 64 multiprocessors to keep it busy. */
static float streaming_microseconds(const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k, double blocks)
{
    double megabytes = 1e-6 * (double)gemm->n * (double)gemm->k * gw_dtype_size(gemm->x.dtype);
    double x_reads =
        gemm->m <= 64 && megabytes > 6 ? 0.06 * megabytes * tactic.tile_m / tactic.tile_n + (divides_k ? 0.6 : 0) : 0;
    return (float)(GW_SM90_ESTIMATE_SCALE * (1 + megabytes / 2.75 * fmax(1, 64 / blocks) + x_reads));
}

static float widening_microseconds(const gw_gemm_problem *gemm)
{
    double bytes = 3 * (double)gemm->n * (double)gemm->k;
    return gemm->w.dtype == gemm->x.dtype ? 0 : (float)(GW_SM90_ESTIMATE_SCALE * (1.5 + bytes / 4e6));
}

float gw_sm90_dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    int dividing = divides_k ? tactic.cluster : 1, sharing = divides_k ? 1 : tactic.cluster;
    int64_t clusters = gw_sm90_tiles(gemm, tactic) / sharing;
    double waves = (double)gw_ceil_div(clusters, gw_sm90_resident_clusters(device, tactic.cluster));
    double blocks = (double)(clusters * tactic.cluster) / waves;
    double slabs = waves * (double)gw_ceil_div(gw_sm90_slabs(gemm), dividing);
    bool leaves_room = gw_sm90_dense_leaves_room(device, tactic, divides_k);
    bool takes_turns = !divides_k && gw_sm90_dense_can_take_turns(gemm, tactic);

    double exposed_epilogues = 1 + (waves - 1) * (takes_turns ? 0.5 : leaves_room ? 0.112 : 1);
    double clustering = divides_k ? 1500 * (waves - 1) : sharing > 1 ? 545 + 113 * sharing * waves : 0;
    /* Multiprocessors that this kernel fills cannot load the next one's weights meanwhile. */
    double crowding = (leaves_room ? 1930 : 3620) * blocks / device->processors;
    float work = microseconds(2000 + slabs * dense_slab(tactic, sharing, blocks, slabs > tactic.stages) +
                              exposed_epilogues * dense_epilogue(gemm, tactic, divides_k) + clustering + crowding);
    return fmaxf(work, streaming_microseconds(gemm, tactic, divides_k, blocks)) + widening_microseconds(gemm);
}
