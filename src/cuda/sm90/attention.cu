/* Launches Hopper's attention. attention_kernel.cuh has the kernel, and the files beside this one its variants. */
#include "cuda/numbers.cuh"
#include "cuda/sm90/attention_block.cuh"
#include "cuda/sm90/head_map.cuh"

namespace
{

/* TMA is slower at filling the rest of a row with zeros than at leaving it alone. */
int slab_channels(const gw_attention_problem &p, const gw_sm90_attention_variant &variant)
{
    return variant.head_size <= SLAB && p.head_size == p.value_size ? p.head_size : SLAB;
}

/* For the boxes that map_heads() cannot serve. */
gw_status map_blank(CUtensorMap *map, const attention_arguments &a, int rows, gw_error *err)
{
    const gw_axis axes[] = {{1, 1, a.slab_bytes / 2}, {rows, 0, rows}, {1, 0, 1}, {1, 0, 1}, {1, 0, 1}};
    return gw_swizzled_map(map, a.problem.q.data, a.problem.dtype, SLAB_ROW_BYTES, axes, GW_COUNT(axes), err);
}

gw_status map_operands(attention_arguments *a, int queries, gw_error *err)
{
    const gw_attention_problem &p = a->problem;
    const bool paged = p.lookup.kind == GW_PAGED;
    const int64_t batch = paged ? p.lookup.choices : p.sequences;
    const int64_t keys = paged ? p.lookup.page_size : p.keys.rows;
    GW_TRY(map_blank(&a->blank_q_map, *a, queries, err));
    GW_TRY(map_blank(&a->blank_kv_map, *a, a->piece, err));
    GW_TRY(map_heads(&a->q_map, p.q, {p.sequences, p.queries.rows, p.heads, p.head_size}, queries, a->slab_bytes / 2,
                     err));
    GW_TRY(map_heads(&a->k_map, p.k, {batch, keys, p.kv_heads, p.head_size}, a->piece, a->slab_bytes / 2, err));
    return map_heads(&a->v_map, p.v, {batch, keys, p.kv_heads, p.value_size}, a->piece, a->slab_bytes / 2, err);
}

bool rows_aligned(const gw_score_table &table, int element_bytes)
{
    const int64_t strides = table.batch_stride | table.head_stride | table.query_stride;
    return reinterpret_cast<uintptr_t>(table.data) % 16 == 0 && strides * element_bytes % 16 == 0;
}

/* Equal sections, of whole groups of the heads that share keys. Each half of L2 keeps its own copy of what all read. */
int section_heads(const gw_attention_problem &p)
{
    constexpr int64_t CACHED_BYTES = 16 << 20;
    const int64_t keys = p.keys.offsets ? gw_ceil_div(p.keys.rows, p.sequences) : p.keys.rows;
    const int64_t fitting = gw_max(1, CACHED_BYTES / (2 * keys * (p.head_size + p.value_size)));
    return static_cast<int>(gw_ceil_div(p.kv_heads, gw_ceil_div(p.kv_heads, fitting))) * (p.heads / p.kv_heads);
}

attention_kernel kernel_for(const gw_sm90_attention_variant &variant, gw_dtype dtype)
{
    for (attention_finder *find : {narrow_attention, medium_attention, wide_attention, adjusted_attention})
        if (attention_kernel kernel = find(variant, dtype))
            return kernel;
    return nullptr;
}

/* A workspace may hold anything, and a memset would not overlap its neighbours. */
__global__ void open_queue(unsigned *queue)
{
    admit_next_kernel();
    wait_for_previous_kernel();
    *queue = 0;
}

} // namespace

gw_status gw_attention_sm90(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &p = call->problem.attention;
    const gw_tactic &tactic = call->tactic;
    const gw_sm90_attention_variant variant = gw_sm90_attention_variant_for(&p, tactic);
    const attention_kernel kernel = kernel_for(variant, p.dtype);
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90 attention has no %d x %d tile for this problem", tactic.tile_m,
                       tactic.tile_n);

    attention_arguments a = {};
    a.problem = p;
    a.layout = gw_sm90_attention_layout_of(stream->device, &p, tactic);
    a.stages = tactic.stages;
    a.slab_bytes = 2 * slab_channels(p, variant);
    a.piece = gw_sm90_attention_piece(&p, tactic.tile_n);
    a.tickets = static_cast<unsigned>(gw_query_slots(&p, tactic.tile_m) * p.heads);
    a.section_heads = section_heads(p);
    a.heads = wide_divisor::of(p.heads);
    a.heads_sharing = wide_divisor::of(p.heads / p.kv_heads);
    a.tiles_each = wide_divisor::of(gw_ceil_div(p.queries.rows, tactic.tile_m));
    a.scale_log2 = p.scale * LOG2_E;
    const bool has_lengths = p.queries.offsets || p.queries.lengths || p.keys.offsets || p.keys.lengths;
    a.plans_early = (p.constant_offsets || !has_lengths) && !p.diagonals && !p.dropout.seed_offset;
    /* ALiBi's scores can rise at every step. */
    a.exact_peaks = p.max_logits || (p.slopes && !p.causal);
    a.bias_bytes = p.bias.data ? gw_dtype_size(p.bias_dtype) : 0;
    a.bias_aligned = rows_aligned(p.bias, a.bias_bytes);
    GW_TRY(map_operands(&a, tactic.tile_m, err));
    const int resident = gw_sm90_attention_resident(stream->device, &p, tactic);
    if (gw_sm90_attention_queues(stream->device, &p, tactic.tile_m, resident)) {
        a.queue = static_cast<unsigned *>(call->workspace);
        GW_TRY(launch(stream, open_queue, {dim3(1), 1, 0, 0}, a.queue, err));
    }
    /* Ragged sequences may have more tiles than their mean length suggests, so the grid is all that fits at once. */
    int fitting = variant.resident;
    while (a.layout.end > gw_sm90_attention_room(stream->device, fitting) && fitting > 1)
        fitting--;
    const dim3 grid(gw_min(a.tickets, fitting * stream->device->processors));
    a.one_round = grid.x == a.tickets && !gw_has_padding_to_clear(&p);
    return launch(stream, kernel, {grid, attention_threads(variant.groups, variant.resident), a.layout.end, 0}, a, err);
}
