/* Attention's backward pass on mma.sync, with every option and type, from Turing on.
 *
 * Work    A block owns one head of a tile of keys, and a warp 16 or 32 of them. It walks the queries that may see any,
 *         in each head of its group. Its scores are transposed, so P and dS feed dv and dk from registers. It also adds
 *         dS K to sums of dq in the workspace, in whatever order the blocks come, and a last kernel rounds them.
 *         In deterministic mode the same kernel runs again instead, with the sides exchanged: a block owns queries,
 *         walks the keys and writes dq. That is seven products instead of five.
 *         In FP32 it also runs beforehand, owning queries, only to sum each one's row and correct its statistics.
 *         Past 128 channels, dk and dv outgrow the registers, and two blocks each sum half of them.
 *
 * Shared  rows   owning keys            owning queries
 *         owned  k, and at the end dk   q, and at the end dq    the spare bytes of a warp's first rows hold its note
 *         owned  v, and at the end dv   d_out, statistics
 *         step   q, statistics          k                       arrives during dP
 *         step   d_out                  v                       arrives once it has been used
 *         owned  dS                     nothing
 *
 * Edges   Rows past a length and channels past a head's are zeros, and nothing is read for them. */
#pragma once

#include "cuda/attention_backward.h"
#include "cuda/mma/backward_block.cuh"

template <typename Shape>
__global__ void __launch_bounds__(Shape::THREADS, Shape::RESIDENT)
    backward_mma(const __grid_constant__ backward_arguments a)
{
    if constexpr (Shape::IS_BUILT) {
        const gw_attention_problem &p = a.problem.forward;
        const int head = static_cast<int>(blockIdx.y * a.band_heads + blockIdx.x % a.band_heads);
        wait_for_previous_kernel();
        const side_tile own = tile_in_slot<Shape::OWNED, Shape::OWNS_KEYS>(p, blockIdx.x / a.band_heads, a.tiles_each);
        if (own.rows.first < own.rows.end)
            backward_block<Shape>{a, p, shared_base(), warp_index(), head}.run(own);
    }
}

template <typename Shape>
gw_status launch_backward_pass(const gw_stream *stream, backward_arguments a, gw_error *err)
{
    const gw_attention_problem &p = a.problem.forward;
    const gw_side &side = Shape::OWNS_KEYS ? p.keys : p.queries;
    const int heads = Shape::OWNS_KEYS ? p.kv_heads : p.heads;
    const int64_t query_bytes = gw_mean_rows(&p.queries, p.sequences) * a.group_heads * (p.head_size + p.value_size) *
                                (a.query_sums ? 2 : 1) * Shape::ELEMENT_BYTES;
    a.band_heads = heads_a_band(heads, 2 * (Shape::OWNS_KEYS ? query_bytes : key_bytes_a_head(p)));
    a.tiles_each = tiles_each_of(side, Shape::OWNED);
    const dim3 grid(gw_side_slots(&side, p.sequences, Shape::OWNED) * a.band_heads, heads / a.band_heads, Shape::PARTS);
    return launch(stream, backward_mma<Shape>, {grid, Shape::THREADS, Shape::SHARED_BYTES, 0}, a, err);
}

template <typename T, auto... VARIANT>
gw_status launch_backward_variant(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    constexpr int TILE = GW_PORTABLE_STATISTICS_TILE;
    const gw_attention_backward_problem &b = call->problem.attention_backward;
    const gw_attention_problem &p = b.forward;
    const int sum_channels = gw_mma_backward_sum_channels(&b);
    char *own_workspace = static_cast<char *>(call->workspace) + gw_backward_common_bytes(stream->device, &b, TILE);
    backward_arguments a = {b, gw_statistics_in(call->workspace, &p, TILE)};
    a.query_sums = sum_channels ? reinterpret_cast<float *>(own_workspace) : nullptr;
    a.group_heads = p.heads / p.kv_heads;
    a.factor = p.scale * LOG2_E;
    GW_TRY(gw_prepare_backward(stream, &b, a.statistics, a.query_sums, sum_channels, err));
    if constexpr (IS_FP32<T>)
        GW_TRY((launch_backward_pass<backward_shape<T, backward_pass::TOTALS, VARIANT...>>(stream, a, err)));
    GW_TRY((launch_backward_pass<backward_shape<T, backward_pass::KEYS, VARIANT...>>(stream, a, err)));
    if (!a.query_sums)
        GW_TRY((launch_backward_pass<backward_shape<T, backward_pass::QUERIES, VARIANT...>>(stream, a, err)));
    else
        GW_TRY(launch(stream, round_query_sums<T>, {dim3(gw_query_slots(&p, TILE) * p.heads), ROUNDING_THREADS, 0, 0},
                      rounding_arguments{p, b.dq, a.statistics, a.query_sums}, err));
    return gw_table_gradients(stream, &b, a.statistics, err);
}

template <typename T>
gw_status launch_backward(const gw_stream *stream, const gw_call *call, gw_error *err)
{
#define GW_LAUNCH_IF_IT_SERVES(...)                                                                                    \
    if (gw_mma_backward_serves({__VA_ARGS__}, &call->problem.attention_backward.forward, call->tactic))                \
        return launch_backward_variant<T, __VA_ARGS__>(stream, call, err);
    if constexpr (IS_FP32<T>) {
        GW_MMA_BACKWARD_FP32_VARIANTS(GW_LAUNCH_IF_IT_SERVES)
    } else {
        GW_MMA_BACKWARD_16_BIT_VARIANTS(GW_LAUNCH_IF_IT_SERVES)
    }
#undef GW_LAUNCH_IF_IT_SERVES
    return GW_FAIL(err, GW_INVALID, "mma.sync attention's backward pass has no tile of %d queries and %d keys",
                   call->tactic.tile_m, call->tactic.tile_n);
}
