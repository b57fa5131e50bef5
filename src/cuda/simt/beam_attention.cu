/* A decoder's attention: one query a beam, on keys that an input's beams share and then on each beam's own.
 *
 * There is little arithmetic, so the time is that of the loads which wait for each other. A beam's past is settled
 * before its step begins, so the first pass of keys and values is in registers before the previous kernel ends. After
 * the wait there is one trip to the L2, for the query and the newest key and value.
 *
 * Work    A block takes one head of one beam, or of GW_BEAM_TILE beams that have no cache, and one part of the keys.
 *         LANES lanes hold a key, an octet each, and a lane holds four keys a pass. The last warp adds the newest key,
 *         and appends it to the cache.
 * Shared  Each warp's summary for each beam: its weighted values, their total weight and its highest score.
 * Parts   Where the keys are divided, each block leaves such a summary in the workspace, for a second kernel.
 * Order   Summaries are merged in a fixed order, so every run gives the same bits. */
#include "cuda/simt/elements.cuh"
#include "cuda/summary.cuh"
#include "problem/aligned_heads.h"

#include <float.h>

namespace
{

constexpr int WARPS = 8; /* at most */
constexpr int LANE_KEYS = 4;

/* For operands whose type and alignment are known only at run time. */
struct any_type;

struct arguments {
    gw_beam_attention_problem p;
    int parts;
    float *summaries; /* [rows, heads, parts, head size + 2] */
};

/* A lane's view of one head of one beam. */
struct site {
    int input, row, head, channel;
    int start, shared, past; /* the first of the shared keys, their number, and that of all keys but the newest */
};

template <typename T>
__device__ __forceinline__ char *address_of(const gw_beam_attention_problem &p, const site &at, const gw_heads &heads,
                                            int64_t token)
{
    const int bytes = std::is_same_v<T, any_type> ? gw_dtype_size(p.dtype) : 2;
    return static_cast<char *>(heads.data) +
           (token * heads.token_stride + at.head * heads.head_stride + at.channel) * bytes;
}

/* A lane's octet as it is loaded. 16-bit ones are widened only when they are used, which halves their registers. */
template <typename T>
struct held {
    uint4 stored;

    /* A NULL address gives zeros. */
    __device__ __forceinline__ void read(const char *from, gw_dtype /* dtype */, int channels)
    {
        stored = from && channels > 0 ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
    }

    __device__ __forceinline__ octet widened() const
    {
        octet wide;
        unpack_eight<T>(wide.values, stored);
        return wide;
    }

    __device__ __forceinline__ void write(char *to, gw_dtype /* dtype */, int channels) const
    {
        if (channels > 0)
            *reinterpret_cast<uint4 *>(to) = stored;
    }
};

template <>
struct held<any_type> {
    octet wide;

    __device__ __forceinline__ void read(char *from, gw_dtype dtype, int channels)
    {
        wide = from && channels > 0 ? read_octet(gw_matrix{from, 0, dtype}, 0, 0, channels) : octet{};
    }

    __device__ __forceinline__ octet widened() const
    {
        return wide;
    }

    __device__ __forceinline__ void write(char *to, gw_dtype dtype, int channels) const
    {
        write_octet(gw_matrix{to, 0, dtype}, 0, 0, channels, wide);
    }
};

template <typename T, int COUNT>
__device__ __forceinline__ void read_octets(held<T> (&out)[COUNT], char *const (&from)[COUNT], gw_dtype dtype,
                                            int channels)
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        out[i].read(from[i], dtype, channels);
}

/* Keys, then their values. The bias is in base 2, and is minus infinity where there is no key. */
template <typename T, int KEYS>
struct key_set {
    held<T> entries[2 * KEYS];
    float bias[KEYS];
};

__device__ __forceinline__ float bias_of(const gw_beam_attention_problem &p, const site &at, int position, bool present)
{
    if (!present)
        return -INFINITY;
    return p.bias.values ? LOG2_E * gw_relative_bias_at(p.bias, at.head, position - at.past) : 0;
}

template <typename T, int LANES>
__device__ __forceinline__ void read_past(key_set<T, LANE_KEYS> &keys, const gw_beam_attention_problem &p,
                                          const site &at, int first, int end)
{
    int slots[LANE_KEYS];
    char *from[2 * LANE_KEYS];
    first += lane_index() / LANES;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        const int position = first + i * (WARP / LANES);
        const bool is_cached = position >= at.shared && position < end;
        slots[i] = is_cached ? __ldcg(p.cache.slots + at.row * p.cache.slots_stride + position) : 0;
        keys.bias[i] = bias_of(p, at, position, position < end);
    }
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        const int position = first + i * (WARP / LANES);
        const int64_t entry = gw_cache_entry(&p, position - at.shared, at.input * p.beams + slots[i]);
        const bool is_shared = position < at.shared;
        char *key = is_shared ? address_of<T>(p, at, p.k, at.start + position) : address_of<T>(p, at, p.cache.k, entry);
        char *value =
            is_shared ? address_of<T>(p, at, p.v, at.start + position) : address_of<T>(p, at, p.cache.v, entry);
        from[i] = position < end ? key : nullptr;
        from[LANE_KEYS + i] = position < end ? value : nullptr;
    }
    read_octets<T>(keys.entries, from, p.dtype, p.head_size - at.channel);
}

/* A warp's online softmax for one query. Until publish(), the sums cover only the keys of the lane's own group. */
template <int LANES>
struct summary {
    float peak = -FLT_MAX;
    float total = 0;
    octet values = {};

    template <typename T, int KEYS>
    __device__ __forceinline__ void absorb(const octet &query, const key_set<T, KEYS> &keys, float scale_log2)
    {
        float scores[KEYS];
        float raised = peak;
#pragma unroll
        for (int key = 0; key < KEYS; key++) {
            const octet k = keys.entries[key].widened();
            float dot = 0;
#pragma unroll
            for (int i = 0; i < OCTET; i++)
                dot += query.values[i] * k.values[i];
            scores[key] = fmaf(lanes_sum<LANES>(dot), scale_log2, keys.bias[key]);
            raised = fmaxf(raised, scores[key]);
        }
#pragma unroll
        for (int distance = LANES; distance < WARP; distance *= 2)
            raised = fmaxf(raised, __shfl_xor_sync(ALL_LANES, raised, distance));
        const float shrink = fast_exp2(peak - raised);
        peak = raised;
        total *= shrink;
#pragma unroll
        for (float &value : values.values)
            value *= shrink;
#pragma unroll
        for (int key = 0; key < KEYS; key++) {
            const float weight = fast_exp2(scores[key] - raised);
            total += weight;
            add_to(values, keys.entries[KEYS + key].widened(), weight);
        }
    }

    /* To LANES octets, the total and the peak. */
    __device__ __forceinline__ void publish(float *to)
    {
#pragma unroll
        for (int distance = LANES; distance < WARP; distance *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
            for (float &value : values.values)
                value += __shfl_xor_sync(ALL_LANES, value, distance);
        }
        if (lane_index() >= LANES)
            return;
        const float *v = values.values;
        reinterpret_cast<float4 *>(to)[2 * lane_index()] = {v[0], v[1], v[2], v[3]};
        reinterpret_cast<float4 *>(to)[2 * lane_index() + 1] = {v[4], v[5], v[6], v[7]};
        *reinterpret_cast<float2 *>(to + LANES * OCTET) = {total, peak};
    }
};

using merged = key_summary<1>;

/* One channel of up to MOST summaries, whose total and peak follow `channels` values. */
template <int MOST>
__device__ __forceinline__ merged merge(const float *summaries, int count, int stride, int channels, int channel)
{
    return merged::of<MOST>(count, [&](int i) {
        const float *part = summaries + i * stride;
        return merged{{part[channel]}, part[channels], part[channels + 1]};
    });
}

__device__ __forceinline__ void write_result(const gw_beam_attention_problem &p, int64_t row, int head, int channel,
                                             merged result)
{
    write_element(p.out.data, p.dtype, row * p.out.token_stride + head * p.out.head_stride + channel,
                  result.values[0] * result.share());
}

__device__ __forceinline__ void write_part(const arguments &a, int64_t row, int head, int channel, merged result)
{
    float *to = a.summaries + ((row * a.p.heads + head) * a.parts + blockIdx.y) * (a.p.head_size + 2);
    to[channel] = result.values[0];
    if (channel == 0) {
        to[a.p.head_size] = result.total;
        to[a.p.head_size + 1] = result.peak;
    }
}

template <typename T>
__device__ __forceinline__ void append(const gw_beam_attention_problem &p, const site &at, const key_set<T, 1> &newest)
{
    const int64_t entry = gw_cache_entry(&p, at.past - at.shared, at.row);
    const int channels = p.head_size - at.channel;
    newest.entries[0].write(address_of<T>(p, at, p.cache.k, entry), p.dtype, channels);
    newest.entries[1].write(address_of<T>(p, at, p.cache.v, entry), p.dtype, channels);
}

template <typename T, int LANES, int BEAMS>
__global__ void __launch_bounds__(WARPS *WARP, BEAMS > 1 || std::is_same_v<T, any_type> ? 1 : 2)
    beam_attention(const __grid_constant__ arguments a)
{
    constexpr int CHANNELS = LANES * OCTET;
    constexpr int WARP_KEYS = LANE_KEYS * WARP / LANES;
    __shared__ __align__(16) float summaries[BEAMS][WARPS][CHANNELS + 4];
    const gw_beam_attention_problem &p = a.p;
    const int warps = static_cast<int>(blockDim.x) / WARP;
    admit_next_kernel();
    if (!p.settled_past)
        wait_for_previous_kernel();

    const int beams = static_cast<int>(p.beams);
    const int tiles = (beams + BEAMS - 1) / BEAMS;
    const int tile = static_cast<int>(blockIdx.x) / p.heads;
    const int tile_beams = min(BEAMS, beams - tile % tiles * BEAMS);
    const bool caches = BEAMS == 1 && p.cache.lengths;
    site at = {tile / tiles,
               tile / tiles * beams + tile % tiles * BEAMS,
               static_cast<int>(blockIdx.x) % p.heads,
               lane_index() % LANES * OCTET,
               0,
               0,
               0};
    const bool done = p.done && __ldcg(p.done + at.input);
    at.start = __ldcg(p.offsets + at.input);
    at.shared = p.shared_keys ? p.shared_keys : __ldcg(p.offsets + at.input + 1) - at.start;
    at.past = caches ? __ldcg(p.cache.lengths + at.input) - 1 : at.shared;
    if (done) {
        wait_for_previous_kernel();
        return;
    }

    const int part_keys = (at.past + a.parts - 1) / a.parts;
    const int end = min(at.past, part_keys * static_cast<int>(blockIdx.y + 1));
    int first = part_keys * static_cast<int>(blockIdx.y) + warp_index() * WARP_KEYS;
    key_set<T, LANE_KEYS> keys;
    read_past<T, LANES>(keys, p, at, first, end);

    const bool adds_newest = caches && warp_index() == warps - 1 && blockIdx.y == gridDim.y - 1;
    const bool holds_newest = adds_newest && lane_index() < LANES;
    char *from[BEAMS + 2];
#pragma unroll
    for (int beam = 0; beam < BEAMS; beam++)
        from[beam] = beam < tile_beams ? address_of<T>(p, at, p.q, at.row + beam) : nullptr;
    from[BEAMS] = holds_newest ? address_of<T>(p, at, p.cache.new_k, at.row) : nullptr;
    from[BEAMS + 1] = holds_newest ? address_of<T>(p, at, p.cache.new_v, at.row) : nullptr;
    const float newest_bias = bias_of(p, at, at.past, holds_newest);
    const float scale_log2 = p.scale * LOG2_E;

    wait_for_previous_kernel();
    held<T> fresh[BEAMS + 2];
    read_octets<T>(fresh, from, p.dtype, p.head_size - at.channel);
    summary<LANES> sums[BEAMS];
    while (first < end) {
#pragma unroll
        for (int beam = 0; beam < BEAMS; beam++)
            sums[beam].absorb(fresh[beam].widened(), keys, scale_log2);
        first += warps * WARP_KEYS;
        if (first < end)
            read_past<T, LANES>(keys, p, at, first, end);
    }
    const key_set<T, 1> newest = {{fresh[BEAMS], fresh[BEAMS + 1]}, {newest_bias}};
    if (adds_newest)
        sums[0].absorb(fresh[0].widened(), newest, scale_log2);
#pragma unroll
    for (int beam = 0; beam < BEAMS; beam++)
        sums[beam].publish(summaries[beam][warp_index()]);
    __syncthreads();

    const int beam = static_cast<int>(threadIdx.x) / CHANNELS;
    const int channel = static_cast<int>(threadIdx.x) % CHANNELS;
    if (beam < tile_beams && channel < p.head_size) {
        const merged result = merge<WARPS>(summaries[beam][0], warps, CHANNELS + 4, CHANNELS, channel);
        if (a.parts == 1)
            write_result(p, at.row + beam, at.head, channel, result);
        else
            write_part(a, at.row + beam, at.head, channel, result);
    }
    if (holds_newest)
        append<T>(p, at, newest);
}

/* A block takes one head of one beam, and a thread one channel. */
__global__ void merge_parts(const __grid_constant__ arguments a)
{
    const gw_beam_attention_problem &p = a.p;
    const int row = static_cast<int>(blockIdx.x) / p.heads;
    const int channel = static_cast<int>(threadIdx.x);
    const int stride = p.head_size + 2;
    const float *summaries = a.summaries + static_cast<int64_t>(blockIdx.x) * a.parts * stride;
    const int32_t *done = p.done ? p.done + row / p.beams : nullptr;
    admit_next_kernel();
    wait_for_previous_kernel();
    const merged result = merge<GW_MAX_KEY_PARTS>(summaries, a.parts, stride, p.head_size, channel);
    if (!done || !*done)
        write_result(p, row, static_cast<int>(blockIdx.x) % p.heads, channel, result);
}

bool takes_vectors(const gw_beam_attention_problem &p)
{
    const gw_heads read[] = {p.q, p.k, p.v, p.cache.k, p.cache.v, p.cache.new_k, p.cache.new_v};
    for (const gw_heads &heads : read)
        if (!gw_heads_are_aligned(heads, p.dtype))
            return false;
    return p.dtype != GW_F32 && p.head_size % OCTET == 0;
}

template <int BEAMS>
auto narrow_kernel(const gw_beam_attention_problem &p)
{
    if (!takes_vectors(p))
        return beam_attention<any_type, 8, BEAMS>;
    return p.dtype == GW_F16 ? beam_attention<f16, 8, BEAMS> : beam_attention<bf16, 8, BEAMS>;
}

} // namespace

gw_status gw_beam_attention_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_beam_attention_problem &p = call->problem.beam_attention;
    const arguments a = {p, call->tactic.cluster, static_cast<float *>(call->workspace)};
    auto kernel = call->tactic.tile_m == 1 ? narrow_kernel<1>(p) : narrow_kernel<GW_BEAM_TILE>(p);
    const int lanes = p.head_size > 8 * OCTET ? WARP : 8;
    if (lanes == WARP)
        kernel = beam_attention<any_type, WARP, 1>;
    const dim3 grid(p.inputs * gw_ceil_div(p.beams, call->tactic.tile_m) * p.heads, a.parts);
    GW_TRY(launch(stream, kernel, {grid, call->tactic.tile_n / LANE_KEYS * lanes, 0, 0}, a, err));
    if (a.parts == 1)
        return GW_OK;
    return launch(stream, merge_parts, {dim3(p.inputs * p.beams * p.heads), p.head_size, 0, 0}, a, err);
}
