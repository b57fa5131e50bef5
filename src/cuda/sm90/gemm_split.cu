/* The GEMM for few rows, and for FP32: one tile a cluster, whose blocks divide k between them.
 *
 * wgmma always takes 64 rows, so we compute Y^T: W supplies the rows, and the tokens go in the narrow dimension.
 *
 * Work    A warpgroup multiplies each 64 rows of W. After them come a warp that loads, one that reads the rows'
 *         statistics and, for FP32, two that extract the low bits of X. Each block then sends its partial sums to
 *         the block that owns those tokens, which adds them by rank, so every run gives the same bits. The types
 *         narrower than FP32 are branches of one kernel.
 *
 * Shared  offset  bytes                   holds                                written by     read by
 *              0  1K                      full[], empty[], extracted[], sums   mbarriers
 *             1K  stages x (TILE_N x 128  W, 128B swizzle                      TMA            multipliers
 *                   + TILE_M x 128        X, 128B swizzle                      TMA            multipliers
 *                   + TILE_M x 128)       16-bit X on e4m3 W: more of X        TMA            multipliers
 *                                         FP32: the low bits of X              extractors     multipliers
 *           then  ~TILE_M x TILE_N x 4    [rank][owned pair][column] float2    every block    multipliers
 *                                         (for 32 tokens or more, in the ring's place, after the sums that go out)
 *           then  3 x TILE_N x 4          the columns' scale, bias and gain    multipliers    multipliers
 *           then  16 an owned token       row statistics                       its warp       multipliers
 *
 * Memory  To keep memory busy through a chain of GEMMs, the ring fills with W before the previous kernel has ended,
 *         and the rest of W may be pulled into L2 meanwhile.
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. Dead rows are computed like live ones: a bucket
 *         has few of them, and reading the live count would delay every load. */
#include "cuda/sm90/split_finish.cuh"
#include "cuda/sm90/split_multiply.cuh"
#include "cuda/sm90/split_send.cuh"

namespace
{

template <typename Block>
__device__ __forceinline__ void multiply_and_finish(const Block &block, int warp)
{
    const split_arguments &a = block.a;
    const split_multiplier<Block> multiplier(block, warp);
    float sums[Block::TILE_M / 2] = {};
    pin(sums);
    if (!Block::SENDS_IN_BULK && a.cluster > 1) {
        cluster_arrive();
        cluster_wait();
    }
    auto multiply_and_send = [&] {
        if constexpr (Block::FP32)
            multiplier.tf32x3(sums);
        else
            multiplier.narrow(sums);
        if constexpr (Block::SENDS_IN_BULK)
            split_sender<Block>{block}.send_in_bulk(sums, warp);
        else
            split_sender<Block>{block}.send_each(sums);
    };
    /* Larger tiles have no registers for the finisher while they multiply. */
    if constexpr (!Block::FP32 && Block::TILE_M * Block::GROUPS <= 64) {
        split_finisher<Block> finisher(block, warp);
        wait_for_previous_kernel();
        finisher.load_residuals(finisher.residuals, 0);
        multiply_and_send();
        finisher.finish();
    } else {
        wait_for_previous_kernel();
        multiply_and_send();
        split_finisher<Block> finisher(block, warp);
        finisher.load_residuals(finisher.residuals, 0);
        finisher.finish();
    }
}

template <typename Block>
__global__ void
__launch_bounds__(Block::THREADS,
                  Block::FP32 ? 1 : 65536 / GW_SM90_SPLIT_REGISTERS(Block::TILE_M, Block::TILE_N) / Block::THREADS)
    gemm_split(const __grid_constant__ split_arguments a)
{
    const Block block(a, shared_base());
    const int warp = warp_index();
    const int helper = warp - Block::WARPS;

    if (warp == 0 && elect_lane()) {
        block.init_barriers();
    } else if (helper == 0 && elect_lane()) {
        prefetch_map(a.w_map);
        prefetch_map(a.x_map);
    }
    __syncthreads();
    if (helper < 0) {
        multiply_and_finish(block, warp);
        return;
    }
    /* Sends in bulk meet late, when these warps have exited and no longer count. */
    const bool meets = !Block::SENDS_IN_BULK && a.cluster > 1;
    if (meets)
        cluster_arrive();
    if (helper == 0 && elect_lane())
        block.load_early();
    /* A warp that arrives and then exits would be counted twice. */
    __syncwarp();
    if (meets)
        cluster_wait();
    if (helper == 0) {
        if (elect_lane())
            block.load_rest();
    } else if (helper == 1) {
        block.read_constants();
        block.read_statistics();
    } else if constexpr (Block::FP32) {
        split_multiplier<Block>(block, warp).extract_low_bits((helper - 2) * WARP + lane_index());
    }
}

split_product product_of(const gw_gemm_problem &gemm)
{
    const bool widens = gemm.w.dtype != gemm.x.dtype;
    switch (gemm.x.dtype) {
    case GW_F32:
        return split_product::TF32X3;
    case GW_F16:
        return widens ? split_product::WIDENED_F16 : split_product::F16;
    case GW_BF16:
        return widens ? split_product::WIDENED_BF16 : split_product::BF16;
    default:
        return gemm.fast_accumulation ? split_product::E4M3_FAST : split_product::E4M3;
    }
}

template <typename Block>
gw_status launch_tile(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_gemm_problem &gemm = call->problem.gemm;
    const gw_tactic &tactic = call->tactic;
    const gw_sm90_split_layout layout = gw_sm90_split_layout_of(&gemm, tactic);
    const dim3 grid(tactic.cluster, gw_ceil_div(gemm.n, Block::TILE_N), gw_ceil_div(gemm.m, Block::TILE_M));
    split_arguments a = {};
    GW_TRY(gw_slab_map(&a.x_map, gemm.x, gemm.m, gemm.k, Block::TILE_M, err));
    GW_TRY(gw_slab_map(&a.w_map, gemm.w, gemm.n, gemm.k, Block::TILE_N, err));
    a.gemm = gemm;
    a.norms = folded_norms_of(gemm);
    a.curve = curve_of(gemm.activation);
    a.w_policy = grid.z == 1 ? EVICT_FIRST : EVICT_NORMAL;
    a.clocks_between_slabs = stream->overlap ? clocks_between_loads(int64_t{grid.x} * grid.y * Block::W_BYTES) : 0;
    a.product = product_of(gemm);
    a.slab_width = SLAB_BYTES / gw_dtype_size(gemm.w.dtype);
    a.slabs = static_cast<int>(gw_sm90_split_slabs(&gemm));
    a.x_slabs = gw_dtype_size(gemm.x.dtype) / gw_dtype_size(gemm.w.dtype);
    a.stages = tactic.stages;
    a.stage_bytes = layout.stage_bytes;
    a.stage_units = layout.stage_bytes / 16;
    a.partials_offset = layout.partials_offset;
    a.constants_offset = layout.constants_offset;
    a.cluster = tactic.cluster;
    a.by_cluster = divisor::of(tactic.cluster);
    a.owned_pairs = layout.owned_pairs;
    a.owner_multiplier = static_cast<int>(gw_ceil_div(1 << 16, a.owned_pairs));
    a.overlap_ratio = tactic.overlap_ratio;
    a.prefetch_ratio = fmaxf(tactic.prefetch_ratio, 0);
    a.y_bytes = gw_dtype_size(gemm.y.dtype);
    a.y_row_bytes = gemm.y.stride * a.y_bytes;
    a.residual_row_bytes = gemm.residual.stride * a.y_bytes;
    a.pairs_are_aligned = gw_sm90_pairs_are_aligned(&gemm);
    const launch_shape shape = {grid, Block::THREADS, layout.bytes, tactic.cluster > 1 ? tactic.cluster : 0};
    return launch(stream, gemm_split<Block>, shape, a, err);
}

} // namespace

#define GW_LAUNCH_IF_TILE(fp32, m, n)                                                                                  \
    if (call->tactic.tile_m == (m) && call->tactic.tile_n == (n))                                                      \
        return launch_tile<split_block<(fp32), (m), (n)>>(stream, call, err);

gw_status gw_gemm_sm90_split(const gw_stream *stream, const gw_call *call, gw_error *err)
{
#define GW_NARROW_TILE(m, n) GW_LAUNCH_IF_TILE(false, m, n)
    GW_SM90_SPLIT_TILES(GW_NARROW_TILE)
    return GW_FAIL(err, GW_INVALID, "sm90_split has no %d x %d tile", call->tactic.tile_m, call->tactic.tile_n);
}

gw_status gw_gemm_sm90_tf32x3(const gw_stream *stream, const gw_call *call, gw_error *err)
{
#define GW_FP32_TILE(m, n) GW_LAUNCH_IF_TILE(true, m, n)
    GW_SM90_TF32X3_TILES(GW_FP32_TILE)
    return GW_FAIL(err, GW_INVALID, "sm90_tf32x3 has no %d x %d tile", call->tactic.tile_m, call->tactic.tile_n);
}
