/* Attention for few queries on many keys, with every option and cache, from Ampere on. Its job is to stream the keys.
 *
 * Work    A unit is up to 16 rows, pairs of a query and a head, that share their keys: a group of heads, or beams on
 *         one source. Some blocks divide a unit's keys, and a block's warps take its tiles in turn. Warps run on their
 * own, each with a ring of cp.async stages, until they merge their summaries. The blocks then merge theirs through the
 * cluster, where row r belongs to block r % parts, or through the workspace and a second kernel.
 *
 * Shared  offset  bytes                                 holds
 *              0  128                                   an mbarrier for the inbox
 *            128  a warp: stages x keys x channels x 4  its ring of keys and values, and afterwards its summaries
 *           then  about rows x channels x 4             in a cluster, the inbox: [owned row][block] summaries */
#include "cuda/mma/decode_merge.cuh"
#include "cuda/mma/decode_warp.cuh"
#include "cuda/sm90/barrier.cuh"

namespace
{

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_CLUSTERS = true;
#else
constexpr bool HAS_CLUSTERS = false;
#endif

template <typename T, int CHANNELS>
struct decode_block {
    using loader_type = decode_loader<CHANNELS>;
    static constexpr int KEYS = loader_type::KEYS, STAGE_BYTES = 2 * loader_type::HALF_BYTES;
    static constexpr int SUMMARY_BYTES = GW_DECODE_SUMMARY_BYTES(CHANNELS), ROW_ITEMS = CHANNELS / 4;

    const decode_arguments &a;
    const decode_unit &unit;
    uint32_t shared;
    int part;

    __device__ __forceinline__ void attend() const
    {
        const gw_attention_problem &p = a.p;
        const gw_range keys = gw_keys_seen_by_any(&p, &unit.sequence, unit.queries.first, unit.queries.end - 1);
        const gw_range plain = gw_keys_seen_by_all(&p, &unit.sequence, unit.queries.first, unit.queries.end - 1);
        const uint32_t tiles = (keys.end - keys.first + KEYS - 1) / KEYS, parts = a.parts;
        const int end = min(keys.end, keys.first + static_cast<int>(tiles * (part + 1) / parts) * KEYS);
        const int turn_keys = a.layout.warps * KEYS;
        const uint32_t ring = shared + GW_DECODE_HEADER_BYTES + warp_index() * a.layout.warp_bytes;
        const loader_type loader = {p, unit, keys.end};
        decode_warp<T, CHANNELS> warp = {p, unit};
        const gw_range seen[] = {gw_keys_seen_by(&p, &unit.sequence, warp.row_of(0).query),
                                 gw_keys_seen_by(&p, &unit.sequence, warp.row_of(1).query)};
        const uint4 *const queries[] = {warp.query_of(0), warp.query_of(1)};
        int key = keys.first + (static_cast<int>(tiles * part / parts) + warp_index()) * KEYS;

        wait_for_previous_kernel();
        warp.read_queries(queries);
#pragma unroll 1
        for (int stage = 0; stage < a.stages; stage++) {
            if (key + stage * turn_keys < end)
                loader.load(ring + stage * STAGE_BYTES, key + stage * turn_keys);
            commit_copies();
        }
#pragma unroll 1
        for (int stage = 0; key < end; key += turn_keys, stage = stage + 1 == a.stages ? 0 : stage + 1) {
            const uint32_t memory = ring + stage * STAGE_BYTES;
            float scores[KEYS / 2] = {};
            wait_for_copies(a.stages - 1);
            __syncwarp();
            warp.score(scores, memory);
            warp.adjust(scores, {key, keys.end});
            if (key < plain.first || key + KEYS > plain.end)
                hide_outside(scores, key, seen);
            warp.weigh(scores);
            warp.add_values(scores, memory);
            __syncwarp();
            if (key + a.stages * turn_keys < end)
                loader.load(memory, key + a.stages * turn_keys);
            commit_copies();
        }
        warp.write_summaries(ring);
    }

    __device__ __forceinline__ decode_summary merge_warps(int row, int channel) const
    {
        return merge_summaries<CHANNELS>(shared_pointer<char>(shared + GW_DECODE_HEADER_BYTES + row * SUMMARY_BYTES),
                                         a.layout.warps, a.layout.warp_bytes, channel);
    }

    template <typename Action>
    __device__ __forceinline__ void for_each_item(int rows, Action action) const
    {
#pragma unroll 1
        for (uint32_t item = threadIdx.x; item < static_cast<uint32_t>(rows * ROW_ITEMS); item += blockDim.x)
            action(static_cast<int>(item / ROW_ITEMS), static_cast<int>(item % ROW_ITEMS * 4));
    }

    __device__ __forceinline__ int owned_rows() const
    {
        return a.by_parts.into(a.shape.rows + a.parts - 1 - part);
    }

    __device__ __forceinline__ void open_inbox() const
    {
        if (threadIdx.x == 0) {
            barrier_init(shared, 1);
            publish_barriers();
            barrier_expect(shared, owned_rows() * a.parts * (CHANNELS * 4 + 8));
        }
        __syncwarp();
        cluster_arrive();
    }

    __device__ __forceinline__ void merge_in_cluster() const
    {
        const uint32_t inbox = shared + a.layout.inbox_offset;
        cluster_wait();
        for_each_item(a.shape.rows, [&](int row, int channel) {
            const decode_summary own = merge_warps(row, channel);
            const int owned_row = a.by_parts.into(row), owner = row - owned_row * a.parts;
            const uint32_t to = inbox + (owned_row * a.parts + part) * SUMMARY_BYTES;
            send_four(in_block(to + 4 * channel, owner), in_block(shared, owner), own.values);
            if (channel == 0)
                send_to_block(to + 4 * CHANNELS, shared, owner, own.highest, own.total);
        });
        for_each_item(owned_rows(), [&](int owned_row, int channel) {
            const decode_result<T> result(unit, owned_row * a.parts + part, channel);
            barrier_wait(shared, 0);
            result.write(merge_summaries<CHANNELS>(shared_pointer<char>(inbox + owned_row * a.parts * SUMMARY_BYTES),
                                                   a.parts, SUMMARY_BYTES, channel));
        });
    }

    __device__ __forceinline__ void merge_alone() const
    {
        for_each_item(a.shape.rows, [&](int row, int channel) {
            const decode_summary own = merge_warps(row, channel);
            if (a.parts == 1)
                return decode_result<T>(unit, row, channel).write(own);
            auto *to =
                reinterpret_cast<float *>(a.summaries + (int64_t{blockIdx.x} * a.shape.rows + row) * SUMMARY_BYTES);
            *reinterpret_cast<float4 *>(to + channel) = {own.values[0], own.values[1], own.values[2], own.values[3]};
            if (channel == 0)
                *reinterpret_cast<float2 *>(to + CHANNELS) = {own.highest, own.total};
        });
    }
};

template <typename T, int CHANNELS>
__global__ void __launch_bounds__(GW_DECODE_MOST_WARPS *WARP, 1)
    attention_decode(const __grid_constant__ decode_arguments a)
{
    const uint32_t number = blockIdx.x / a.parts;
    admit_next_kernel();
    if (!a.has_no_lengths)
        wait_for_previous_kernel();
    const decode_unit unit(a, number);
    const decode_block<T, CHANNELS> block = {a, unit, shared_base(), static_cast<int>(blockIdx.x - number * a.parts)};
    if (unit.is_idle()) {
        wait_for_previous_kernel();
    } else {
        if constexpr (HAS_CLUSTERS)
            if (a.merges_in_cluster)
                block.open_inbox();
        block.attend();
        __syncthreads();
        if (!a.merges_in_cluster)
            block.merge_alone();
        else if constexpr (HAS_CLUSTERS)
            block.merge_in_cluster();
    }
    clear_padding(a.p, int64_t{blockIdx.x} * a.layout.warps + warp_index(), int64_t{gridDim.x} * a.layout.warps);
}

/* A block takes a row of a unit, and a thread an item. */
template <typename T, int CHANNELS>
__global__ void __launch_bounds__(CHANNELS / 4) merge_decoded(const __grid_constant__ decode_arguments a)
{
    constexpr int SUMMARY_BYTES = GW_DECODE_SUMMARY_BYTES(CHANNELS);
    const int row = static_cast<int>(blockIdx.y), channel = static_cast<int>(4 * threadIdx.x);
    admit_next_kernel();
    if (!a.has_no_lengths)
        wait_for_previous_kernel();
    const decode_unit unit(a, blockIdx.x);
    const decode_result<T> result(unit, row, channel);
    const char *first = a.summaries + (int64_t{blockIdx.x} * a.parts * a.shape.rows + row) * SUMMARY_BYTES;
    wait_for_previous_kernel();
    if (!unit.is_idle())
        result.write(merge_summaries<CHANNELS>(first, a.parts, a.shape.rows * SUMMARY_BYTES, channel));
}

template <typename T, int CHANNELS>
gw_status launch_variant(const gw_stream *stream, const decode_arguments &a, gw_error *err)
{
    const auto units = static_cast<unsigned>(a.shape.units);
    GW_TRY(launch(stream, attention_decode<T, CHANNELS>,
                  {dim3(units * a.parts), a.layout.warps * WARP, a.layout.bytes, a.merges_in_cluster ? a.parts : 0}, a,
                  err));
    if (a.parts == 1 || a.merges_in_cluster)
        return GW_OK;
    return launch(stream, merge_decoded<T, CHANNELS>, {dim3(units, a.shape.rows), CHANNELS / 4, 0, 0}, a, err);
}

template <typename T>
gw_status launch_type(const gw_stream *stream, const decode_arguments &a, gw_error *err)
{
    if (a.shape.channels == 64)
        return launch_variant<T, 64>(stream, a, err);
    return (a.shape.channels == 128 ? launch_variant<T, 128> : launch_variant<T, 256>)(stream, a, err);
}

decode_arguments arguments_for(const gw_device *device, const gw_call *call)
{
    const gw_attention_problem &p = call->problem.attention;
    decode_arguments a = {p, gw_decode_shape_of(&p)};
    a.layout = gw_decode_layout_of(device, a.shape, call->tactic);
    a.parts = call->tactic.cluster;
    a.stages = call->tactic.stages;
    a.query_tiles = static_cast<int>(gw_ceil_div(p.queries.rows, a.shape.tile_queries));
    a.by_tile_heads = divisor::of(a.shape.tile_heads);
    a.by_parts = divisor::of(a.parts);
    a.merges_in_cluster = gw_decode_merges_in_cluster(device, call->tactic);
    a.adjusts_scores = gw_adjusts_scores(&p);
    a.has_no_lengths = !p.queries.offsets && !p.queries.lengths && !p.keys.offsets && !p.keys.lengths && !p.diagonals;
    a.summaries = static_cast<char *>(call->workspace);
    return a;
}

} // namespace

gw_status gw_attention_mma_decode(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const decode_arguments a = arguments_for(stream->device, call);
    return (a.p.dtype == GW_F16 ? launch_type<f16> : launch_type<bf16>)(stream, a, err);
}
