/* The 16-bit and e4m3 GEMM for more than a few rows: tiles of TILE_M tokens by TILE_N columns, on persistent blocks.
 *
 * Work    Warpgroup 0 supplies: a warp loads W, one loads X and the residual, and two fetch the epilogue's constants.
 *         Each further group multiplies 64 rows of the tile. With several tiles a block, two groups take turns instead,
 *         a whole tile each, so that one's epilogue runs beside the other's products.
 *         The blocks of a cluster either have neighbouring columns, and each loads a slice of X for all; or they divide
 *         k for one tile, and each finishes some of its warps' rows, adding the others' sums in the order of rank.
 *         Unless e4m3 sums may be fast, each slab's products start from zero and are then added in FP32.
 *         For 16-bit x, a kernel before this one widens e4m3 weights into the workspace.
 *
 * Shared  offset  bytes                   holds                                   written by    read by
 *              0  1K                      mbarriers
 *             1K  stages x (TILE_M x 128  X, 128B swizzle                         TMA           wgmma
 *                   + TILE_N x 128)       W, 128B swizzle                         TMA           wgmma
 *           then  2 x tile_constants      bias, gain, scale and row statistics    preparers     epilogue
 *           then  the inbox               [warp][sender][4 sums][lane]            other blocks  epilogue
 *         A tile's residual follows its last slab through the ring, in chunks of 32 columns with the 64B swizzle.
 *
 * Stage   loaders:     wait empty[s] -> load W or X, expecting it on full[s]
 *         multiplier:  wait full[s] -> 4 steps of wgmma -> wait for the previous stage's -> arrive on its empty[]
 *
 * Output  TMA shuffles each 32 rows of W so that a thread's sums are 8 neighbouring columns, which it stores in 16
 *         bytes straight from registers. What that cannot serve takes the general epilogue, which stores pairs.
 *         A small block starts while the previous kernel runs. It rehearses its epilogue then, storing nothing, so that
 *         the instructions are in the cache when they count.
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. */
#include "cuda/sm90/dense_block.cuh"
#include "cuda/widen.cuh"

namespace
{

constexpr int64_t SMALL_LAYER_WEIGHTS = 8 << 20;

dense_kernel_finder *finder_for(const gw_gemm_problem &gemm)
{
    if (gemm.x.dtype == GW_E4M3)
        return gemm.fast_accumulation ? dense_kernel_for_fast_e4m3 : dense_kernel_for_e4m3;
    return gemm.x.dtype == GW_F16 ? dense_kernel_for_f16 : dense_kernel_for_bf16;
}

dense_variant variant_for(const gw_gemm_problem &gemm, const gw_tactic &tactic, int64_t rounds)
{
    if (rounds > 1 && gw_sm90_dense_can_take_turns(&gemm, tactic))
        return dense_variant::TAKING_TURNS;
    return gw_sm90_dense_is_general(&gemm) ? dense_variant::GENERAL : dense_variant::USUAL;
}

gw_status map_operands(dense_arguments *a, const gw_gemm_problem &gemm, const gw_tactic &tactic, gw_error *err)
{
    constexpr int CHUNK = GW_SM90_DENSE_CHUNK;
    /* Row 8 j + 2 q + e of each 32 in shared memory is row 8 q + 2 j + e of w: a quad's lane q gets 8 neighbours. */
    const int64_t row = gemm.w.stride;
    const gw_axis along_k = {gemm.k, 1, GW_SM90_SLAB_BYTES / gw_dtype_size(gemm.w.dtype)};
    const gw_axis in_order[] = {along_k, {gemm.n, row, tactic.tile_n}, {1, row, 1}, {1, row, 1}, {1, row, 1}};
    const gw_axis shuffled[] = {
        along_k, {2, row, 2}, {4, 8 * row, 4}, {4, 2 * row, 4}, {gemm.n / CHUNK, CHUNK * row, tactic.tile_n / CHUNK}};
    const gw_axis residual_axes[] = {{gemm.n, 1, CHUNK}, {gemm.m, gemm.residual.stride, tactic.tile_m}};
    const gw_axis *w_axes = gw_sm90_dense_is_general(&gemm) ? in_order : shuffled;
    GW_TRY(gw_tensor_map(&a->w_map, gemm.w.data, gemm.w.dtype, w_axes, GW_COUNT(shuffled), err));
    if (a->residual_in_ring)
        GW_TRY(gw_tensor_map(&a->residual_map, gemm.residual.data, gemm.residual.dtype, residual_axes,
                             GW_COUNT(residual_axes), err));
    return gw_slab_map(&a->x_map, gemm.x, gemm.m, gemm.k, tactic.tile_m / a->sharing, err);
}

dense_arguments arguments_for(const gw_gemm_problem &gemm, const gw_tactic &tactic, bool divides_k)
{
    dense_arguments a = {};
    a.gemm = gemm;
    a.curve = curve_of(gemm.activation);
    a.norms = folded_norms_of(gemm);
    a.residual_in_ring = gemm.residual.data && !gw_sm90_dense_is_general(&gemm);
    a.scales_columns = gemm.w_scale.values && gemm.w_scale.each_row;
    a.w_scale = a.scales_columns ? gw_scales{} : gemm.w_scale;
    a.alpha = gemm.alpha.is_set ? gemm.alpha.value : 1;
    a.sharing = divides_k ? 1 : tactic.cluster;
    a.dividing = divides_k ? tactic.cluster : 1;
    a.row_tiles = static_cast<int>(gw_ceil_div(gemm.m, tactic.tile_m));
    a.column_groups = static_cast<int>(gw_ceil_div(gemm.n, tactic.tile_n) / a.sharing);
    a.slabs = static_cast<int>(gw_ceil_div(gemm.k * gw_dtype_size(gemm.x.dtype), GW_SM90_SLAB_BYTES));
    a.stages = tactic.stages;
    /* A small layer's weights are used at one go, and would only push the activations out of L2 afterwards. */
    a.w_policy = gemm.n * gemm.k <= SMALL_LAYER_WEIGHTS ? EVICT_FIRST : EVICT_NORMAL;
    a.by_dividing = divisor::of(a.dividing);
    a.by_band_tiles = divisor::of(static_cast<int64_t>(DENSE_BAND) * a.column_groups);
    a.by_last_height = divisor::of((a.row_tiles - 1) % DENSE_BAND + 1);
    a.by_stages = divisor::of(a.stages);
    return a;
}

gw_status launch_dense(const gw_stream *stream, gw_call call, bool divides_k, gw_error *err)
{
    const gw_gemm_problem &gemm = call.problem.gemm;
    const gw_tactic &tactic = call.tactic;
    if (gemm.w.dtype != gemm.x.dtype)
        GW_TRY(widen_weights(stream, &call, err));
    dense_arguments a = arguments_for(gemm, tactic, divides_k);
    GW_TRY(map_operands(&a, gemm, tactic, err));

    int64_t tiles = static_cast<int64_t>(a.row_tiles) * a.column_groups;
    int64_t at_once = gw_sm90_resident_clusters(stream->device, tactic.cluster);
    if (gw_sm90_dense_leaves_room(stream->device, tactic, divides_k))
        at_once *= 2;
    int64_t rounds = divides_k ? 1 : gw_ceil_div(tiles, at_once);
    dim3 grid(tactic.cluster, gw_ceil_div(tiles, rounds));
    int64_t slabs = gw_ceil_div(a.slabs, a.dividing);
    a.admitting_slab = static_cast<int>(gw_min(admitting_slab(tactic, rounds * slabs), INT32_MAX));
    a.prefetched_slabs = static_cast<int>(prefetched_of(&call, slabs - tactic.stages));
    a.one_round = rounds == 1;
    dense_kernel kernel = finder_for(gemm)(tactic, variant_for(gemm, tactic, rounds));
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90_dense has no %d x %d tile", tactic.tile_m, tactic.tile_n);
    return launch(stream, kernel,
                  {grid, GROUP + 2 * tactic.tile_m, gw_sm90_dense_shared_bytes(tactic, divides_k), tactic.cluster}, a,
                  err);
}

} // namespace

gw_status gw_gemm_sm90_dense(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch_dense(stream, *call, false, err);
}

gw_status gw_gemm_sm90_dense_split(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch_dense(stream, *call, true, err);
}
