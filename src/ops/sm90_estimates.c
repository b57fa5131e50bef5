/* What a tactic of the dense GEMM costs, in clocks. The terms follow the kernel's work. There are two fits, both on an
 * H100, because a tactic that is best between copies of itself can be 15% slower between a model's other kernels:
 *
 * - Layers with folded norms: whole BERT models of widths 384, 768 and 1024, at 8 to 16,384 tokens. This includes what
 *   a tactic costs its neighbours, and predicts the order of tactics far better than their times.
 * - The rest: chains of one call on cold weights, for 370 problems of 32 to 16,384 rows in fp16 and e4m3. */
#include "ops/sm90_estimates.h"

#include "ops/gemm.h"

#include <math.h>

/* How a tactic's tiles fall on the multiprocessors. */
typedef struct schedule {
    int sharing;
    double waves;  /* tiles that a multiprocessor takes */
    double rounds; /* of them one after another, since two light blocks run side by side */
    double slabs;  /* of a tile, in one block */
    double blocks; /* in all waves */
    bool leaves_room;
} schedule;

static schedule schedule_of(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    schedule s = {.sharing = divides_k ? 1 : tactic.cluster};
    const int64_t clusters = gw_sm90_tiles(gemm, tactic) / s.sharing;
    const int at_once = gw_sm90_resident_clusters(device, tactic.cluster) - (tactic.cluster == 3);
    s.leaves_room = gw_sm90_dense_leaves_room(device, tactic, divides_k);
    s.waves = (double)gw_ceil_div(clusters, gw_max(at_once, 1));
    s.rounds = s.leaves_room ? ceil(s.waves / 2) : s.waves;
    s.slabs = (double)gw_ceil_div(gw_sm90_slabs(gemm), divides_k ? tactic.cluster : 1);
    s.blocks = (double)(clusters * tactic.cluster);
    return s;
}

/* Five things each set a floor. They overlap, but not wholly, so they add up as the sides of a box to its diagonal. */
static double multiplying(const gw_gemm_problem *gemm, gw_tactic tactic, schedule s)
{
    const double products = s.waves * s.slabs * tactic.tile_m * tactic.tile_n / 42.6;
    const double loop = s.rounds * s.slabs * (158 + (gw_sm90_dense_promotes(gemm) ? 1.71 * tactic.tile_n : 0));
    const double latency = fmax(s.rounds * s.slabs - tactic.stages, 0) * 1560 / tactic.stages;
    const double from_l2 = s.blocks * s.slabs * ((double)tactic.tile_m / s.sharing + tactic.tile_n) / 81;
    const double from_memory = (double)gemm->n * (double)gemm->k * gw_dtype_size(gemm->x.dtype) / 2000;
    const double sharing_a_multiprocessor = s.leaves_room && s.waves > 1 ? 1.08 : 1;
    return hypot(hypot(hypot(products, loop), hypot(latency, from_l2)), from_memory) * sharing_a_multiprocessor;
}

static double finishing(const gw_gemm_problem *gemm, gw_tactic tactic, schedule s, bool divides_k)
{
    const double area = tactic.tile_m * tactic.tile_n;
    const double each_result = 0.102 + (gemm->activation == GW_IDENTITY ? 0 : 0.052) +
                               (gemm->residual.data ? 0.062 : 0) + (gw_sm90_dense_is_general(gemm) ? 0.2 : 0);
    const double tile = area * each_result + (divides_k ? 148.0 * tactic.cluster + 0.086 * area : 0);
    const bool overlaps = s.leaves_room || (!divides_k && gw_sm90_dense_can_take_turns(gemm, tactic));
    return tile * (1 + (s.waves - 1) * (overlaps ? 0.53 : 1)) + (double)gemm->m * (double)gemm->n / 3900;
}

static double clocks_in_chain(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    const schedule s = schedule_of(device, gemm, tactic, divides_k);
    const double filled = s.blocks / s.waves / device->processors;
    const double clustering = divides_k ? 3020 * (s.rounds - 1) + 6 * s.slabs * filled : s.sharing > 1 ? 364 : 0;
    /* Multiprocessors that this kernel fills cannot load the next one's weights meanwhile. */
    const double crowding = s.leaves_room && s.waves == 1 ? 805 * filled : 737 * filled + (filled > 0.5 ? 614 : 0);
    return 1920 + multiplying(gemm, tactic, s) + finishing(gemm, tactic, s, divides_k) + clustering + crowding;
}

/* One slab takes the longest of its products, the loop around them, and its loads. */
static double slab_in_model(gw_tactic tactic, schedule s)
{
    const double products = tactic.tile_m * tactic.tile_n / 32.0;
    const double into_block = (tactic.tile_m + tactic.tile_n) * GW_SM90_SLAB_BYTES / 124.0;
    const double l2_bytes =
        s.blocks / s.waves * ((double)tactic.tile_m / s.sharing + tactic.tile_n) * GW_SM90_SLAB_BYTES;
    const double latency = s.waves * s.slabs > tactic.stages ? 1500.0 / tactic.stages : 0;
    return fmax(fmax(fmax(products, 144), fmax(into_block, latency)), l2_bytes / 8740) + l2_bytes / 8090;
}

static double epilogue_in_model(const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    /* With one warpgroup, no other warp fills the gaps between dependent instructions. */
    const bool alone = tactic.tile_m == 64;
    const double area = tactic.tile_m * tactic.tile_n;
    const double each_result = (gemm->activation == GW_IDENTITY ? 0.183 : 0.235) * (alone ? 1.6 : 1);
    return area * each_result + (divides_k ? 32 + 236.0 * tactic.cluster + 0.0383 * area * (alone ? 2 : 1) : 0);
}

static double clocks_in_model(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    const schedule s = schedule_of(device, gemm, tactic, divides_k);
    const bool takes_turns = !divides_k && gw_sm90_dense_can_take_turns(gemm, tactic);
    const double epilogues = 1 + (s.waves - 1) * (takes_turns ? 0.5 : s.leaves_room ? 0.112 : 1);
    const double clustering = divides_k ? 1500 * (s.waves - 1) : s.sharing > 1 ? 545 + 113 * s.sharing * s.waves : 0;
    const double crowding = (s.leaves_room ? 1930 : 3620) * s.blocks / s.waves / device->processors;
    return 2000 + s.waves * s.slabs * slab_in_model(tactic, s) +
           epilogues * epilogue_in_model(gemm, tactic, divides_k) + clustering + crowding;
}

/* Weights too large for the L2 go out to memory and come back. */
static double widening(const gw_gemm_problem *gemm)
{
    const double weights = (double)gemm->n * (double)gemm->k;
    return gemm->w.dtype == gemm->x.dtype ? 0 : 1900 + weights / (weights > 8e6 ? 500 : 1400);
}

float gw_sm90_dense_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic, bool divides_k)
{
    /* The fit to models knows neither the general epilogue nor weights whose reading is most of a few rows' time. */
    const bool streams = gemm->m <= 256 && gemm->n * gemm->k > 4 << 20;
    const bool in_model = gw_gemm_uses_moments(gemm) && !gw_sm90_dense_is_general(gemm) && !streams;
    const double clocks = in_model ? clocks_in_model(device, gemm, tactic, divides_k)
                                   : GW_SM90_ESTIMATE_SCALE * clocks_in_chain(device, gemm, tactic, divides_k);
    return (float)((clocks + GW_SM90_ESTIMATE_SCALE * widening(gemm)) / 1800);
}
