/* The 16-bit GEMM for more than a few rows: tiles of TILE_M tokens by TILE_N columns, on persistent blocks.
 *
 * Work    Warpgroup 0 supplies: a warp loads W, one loads X and the residual, and two fetch the epilogue's constants.
 *         Each further group multiplies 64 rows of the tile. With several tiles a block, two groups take turns instead,
 *         a whole tile each, so that one's epilogue runs beside the other's products.
 *         The blocks of a cluster either have neighbouring columns, and each loads a slice of X for all; or they divide
 *         k for one tile, and each finishes some of its warps' rows, adding the others' sums in the order of rank.
 *
 * Shared  offset  bytes                   holds                                   written by    read by
 *              0  1K                      mbarriers
 *             1K  stages x (TILE_M x 128  X, 128B swizzle                         TMA           wgmma
 *                   + TILE_N x 128)       W, 128B swizzle                         TMA           wgmma
 *           then  2 x tile_constants      bias, gain and row statistics           preparers     epilogue
 *           then  the inbox               [warp][sender][4 sums][lane]            other blocks  epilogue
 *         A tile's residual follows its last slab through the ring, in chunks of 32 columns with the 64B swizzle.
 *
 * Stage   loaders:     wait empty[s] -> load W or X, expecting it on full[s]
 *         multiplier:  wait full[s] -> 4 steps of wgmma -> wait for the previous stage's -> arrive on its empty[]
 *
 * Output  TMA shuffles each 32 rows of W so that a thread's sums are 8 neighbouring columns, which it stores in 16
 *         bytes straight from registers.
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. */
#include "cuda/sm90/dense_multiply.cuh"
#include "cuda/sm90/dense_supply.cuh"

namespace
{

template <typename T, typename Block>
__global__ void __launch_bounds__(Block::THREADS, GW_SM90_DENSE_IS_LIGHT(Block::TILE_M, Block::TILE_N) ? 2 : 1)
    gemm_dense(const __grid_constant__ dense_arguments a)
{
    const Block block(a);
    const int warp = warp_index();
    if (elect_lane())
        block.set_up(warp);
    __syncthreads();
    if (gridDim.x > 1) {
        cluster_arrive();
        cluster_wait();
    }

    if (warp < 4) {
        if constexpr (Block::HANDS_OVER_REGISTERS)
            give_up_registers<Block::SUPPLIER_REGISTERS>();
        if (warp >= 2)
            prepare_tiles(block, static_cast<int>(threadIdx.x) - 2 * WARP);
        else if (warp == 0 && elect_lane())
            load_weights(block);
        else if (warp == 1 && elect_lane())
            load_activations(block);
    } else {
        if constexpr (Block::HANDS_OVER_REGISTERS)
            take_registers<(504 - Block::SUPPLIER_REGISTERS) / 2>();
        multiply_tiles<T>(block, warp - 4);
    }
}

constexpr int64_t SMALL_LAYER_WEIGHTS = 8 << 20;

using dense_kernel = void (*)(dense_arguments);

template <typename T, int TILE_M, int TILE_N>
dense_kernel kernel_of_tile(bool take_turns)
{
    if constexpr (GW_SM90_DENSE_CAN_TAKE_TURNS(TILE_M, TILE_N, false))
        if (take_turns)
            return gemm_dense<T, dense_block<TILE_M, TILE_N, true>>;
    return gemm_dense<T, dense_block<TILE_M, TILE_N, false>>;
}

dense_kernel kernel_for(gw_dtype dtype, const gw_tactic &tactic, bool take_turns)
{
#define TILE(m, n)                                                                                                     \
    if (tactic.tile_m == (m) && tactic.tile_n == (n))                                                                  \
        return (dtype == GW_F16 ? kernel_of_tile<f16, m, n> : kernel_of_tile<bf16, m, n>)(take_turns);
    GW_SM90_DENSE_TILES(TILE)
    return nullptr;
}

gw_status map_operands(dense_arguments *a, const gw_gemm_problem &gemm, const gw_tactic &tactic, gw_error *err)
{
    constexpr int CHUNK = GW_SM90_DENSE_CHUNK;
    /* Row 8 j + 2 q + e of each 32 in shared memory is row 8 q + 2 j + e of w: a quad's lane q gets 8 neighbours. */
    const int64_t row = gemm.w.stride;
    const gw_axis w_axes[] = {{gemm.k, 1, GW_SM90_SLAB_BYTES / 2},
                              {2, row, 2},
                              {4, 8 * row, 4},
                              {4, 2 * row, 4},
                              {gemm.n / CHUNK, CHUNK * row, tactic.tile_n / CHUNK}};
    const gw_axis residual_axes[] = {{gemm.n, 1, CHUNK}, {gemm.m, gemm.residual.stride, tactic.tile_m}};
    GW_TRY(gw_tensor_map(&a->w_map, gemm.w.data, gemm.w.dtype, w_axes, GW_COUNT(w_axes), err));
    if (gemm.residual.data)
        GW_TRY(gw_tensor_map(&a->residual_map, gemm.residual.data, gemm.residual.dtype, residual_axes,
                             GW_COUNT(residual_axes), err));
    return gw_slab_map(&a->x_map, gemm.x, gemm.m, gemm.k, tactic.tile_m / a->sharing, err);
}

gw_status launch_dense(const gw_stream *stream, const gw_call *call, bool divides_k, gw_error *err)
{
    const gw_gemm_problem &gemm = call->problem.gemm;
    const gw_tactic &tactic = call->tactic;
    dense_arguments a = {};
    a.gemm = gemm;
    a.curve = curve_of(gemm.activation);
    a.norms = folded_norms_of(gemm);
    a.sharing = divides_k ? 1 : tactic.cluster;
    a.dividing = divides_k ? tactic.cluster : 1;
    a.row_tiles = static_cast<int>(gw_ceil_div(gemm.m, tactic.tile_m));
    a.column_groups = static_cast<int>(gw_ceil_div(gemm.n, tactic.tile_n) / a.sharing);
    a.slabs = static_cast<int>(gw_ceil_div(gemm.k, GW_SM90_SLAB_BYTES / 2));
    a.stages = tactic.stages;
    /* A small layer's weights are used at one go, and would only push the activations out of L2 afterwards. */
    a.w_policy = gemm.n * gemm.k <= SMALL_LAYER_WEIGHTS ? EVICT_FIRST : EVICT_NORMAL;
    a.by_dividing = divisor::of(a.dividing);
    a.by_band_tiles = divisor::of(static_cast<int64_t>(DENSE_BAND) * a.column_groups);
    a.by_last_height = divisor::of((a.row_tiles - 1) % DENSE_BAND + 1);
    a.by_stages = divisor::of(a.stages);
    GW_TRY(map_operands(&a, gemm, tactic, err));

    int64_t tiles = static_cast<int64_t>(a.row_tiles) * a.column_groups;
    int64_t at_once = gw_sm90_resident_clusters(stream->device, tactic.cluster);
    if (gw_sm90_dense_leaves_room(stream->device, tactic, divides_k))
        at_once *= 2;
    int64_t rounds = divides_k ? 1 : gw_ceil_div(tiles, at_once);
    dim3 grid(tactic.cluster, gw_ceil_div(tiles, rounds));
    dense_kernel kernel =
        kernel_for(gemm.x.dtype, tactic,
                   rounds > 1 && GW_SM90_DENSE_CAN_TAKE_TURNS(tactic.tile_m, tactic.tile_n, gemm.residual.data));
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90_dense has no %d x %d tile", tactic.tile_m, tactic.tile_n);
    return launch(stream, kernel,
                  {grid, GROUP + 2 * tactic.tile_m, gw_sm90_dense_shared_bytes(tactic, divides_k), tactic.cluster}, a,
                  err);
}

} // namespace

gw_status gw_gemm_sm90_dense(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch_dense(stream, call, false, err);
}

gw_status gw_gemm_sm90_dense_split(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch_dense(stream, call, true, err);
}
