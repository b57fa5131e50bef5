/* The attention that takes every option, type, alignment and head size to 256 on any GPU, without tensor cores.
 *
 * Work    A block takes one head of 8 queries, a warp one query. The warp walks the keys 32 at a time: first a lane
 *         scores one key, then the lanes divide the channels to add up the weighted values.
 * Shared  Each warp's query, [8][256] floats. */
#include "cuda/attention_results.cuh"
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int QUERIES = 8;
constexpr int MAX_HEAD_SIZE = 256;
constexpr int LOADS = 8;
constexpr int LANE_CHANNELS = MAX_HEAD_SIZE / WARP;

/* One head of one query, and what its warp has summed so far. */
struct query_work {
    const gw_attention_problem &p;
    const gw_sequence &sequence;
    int query, head;
    float *channels; /* the query's, in shared memory */
    float highest = -INFINITY;
    float total = 0;
    float out[LANE_CHANNELS] = {};

    __device__ __forceinline__ float dot(int64_t key_index) const
    {
        const gw_matrix k = {gw_matrix_at({p.k.data, 0, p.dtype}, 0, key_index), 0, p.dtype};
        float sum = 0;
        for (int channel = 0; channel < p.head_size; channel += OCTET) {
            const octet part = read_octet(k, 0, channel, p.head_size);
            float products = 0;
#pragma unroll
            for (int i = 0; i < OCTET; i++)
                products += channels[channel + i] * part.values[i];
            sum += products;
        }
        return sum;
    }

    __device__ __forceinline__ float score_of(int key, int64_t key_index) const
    {
        const auto *mask = static_cast<const uint8_t *>(p.mask.data);
        if (mask && !mask[gw_score_index(&p.mask, sequence.index, head, query, key)])
            return -INFINITY;
        float score = p.scale * dot(key_index);
        if (p.softcap > 0)
            score = p.softcap * tanhf(score / p.softcap);
        if (p.bias.data)
            score += read_element(p.bias.data, p.bias_dtype, gw_score_index(&p.bias, sequence.index, head, query, key));
        return score + gw_distance_bias(&p, sequence.index, head, key - query - sequence.diagonal);
    }

    /* A lane holds one key's index and weight; lanes past the last key repeat it with no weight. Loads go out several
     * at a time, or each would wait for the one before. */
    template <typename T>
    __device__ __forceinline__ void add_values(int64_t value_index, float weight, float shrink, int count)
    {
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++) {
            const T *values = static_cast<const T *>(p.v.data) + min(i * WARP + lane_index(), p.value_size - 1);
            float sum = 0;
#pragma unroll 1
            for (int first = 0; first < count && i * WARP < p.value_size; first += LOADS) {
                T loaded[LOADS];
#pragma unroll
                for (int key = 0; key < LOADS; key++)
                    loaded[key] = values[__shfl_sync(ALL_LANES, value_index, first + key)];
#pragma unroll
                for (int key = 0; key < LOADS; key++)
                    sum += __shfl_sync(ALL_LANES, weight, first + key) * static_cast<float>(loaded[key]);
            }
            out[i] = out[i] * shrink + sum;
        }
    }

    __device__ __forceinline__ void attend(int first, int count)
    {
        const int lane = lane_index();
        const int kv_head = gw_kv_head(&p, head);
        const gw_key_place place = gw_key_place_of(&p, &sequence, first + min(lane, count - 1));
        const int64_t value_index = gw_head_index(&p.v, place.batch, place.token, kv_head);
        const float score =
            lane < count ? score_of(first + lane, gw_head_index(&p.k, place.batch, place.token, kv_head)) : -INFINITY;
        const float raised = fmaxf(highest, lanes_max<WARP>(score));
        const float base = raised == -INFINITY ? 0 : raised;
        const float shrink = expf(highest - base);
        const float weight = expf(score - base);
        highest = raised;
        total = total * shrink + lanes_sum<WARP>(weight);

        if (p.dtype == GW_F32)
            add_values<float>(value_index, weight, shrink, count);
        else if (p.dtype == GW_F16)
            add_values<f16>(value_index, weight, shrink, count);
        else
            add_values<bf16>(value_index, weight, shrink, count);
    }

    __device__ __forceinline__ void run()
    {
        const int lane = lane_index();
        const int64_t q = gw_query_index(&p.q, &sequence, query, head);
        __syncwarp();
        for (int channel = lane; channel < MAX_HEAD_SIZE; channel += WARP)
            channels[channel] = channel < p.head_size ? read_element(p.q.data, p.dtype, q + channel) : 0;
        __syncwarp();
        const gw_range keys = gw_keys_seen_by(&p, &sequence, query);
        for (int first = keys.first; first < keys.end; first += WARP)
            attend(first, min(WARP, keys.end - first));

        const gw_softmax_end end = gw_end_softmax(&p, head, highest, total);
        const int64_t result = gw_query_index(&p.out, &sequence, query, head) + lane;
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++)
            if (i * WARP + lane < p.value_size)
                write_element(p.out.data, p.dtype, result + i * WARP, total == 0 ? 0 : out[i] * end.share);
        const int64_t lse = gw_lse_index(&p, &sequence, query, head);
        if (lane == 0 && lse >= 0)
            static_cast<float *>(p.lse.data)[lse] = end.lse;
        if (lane == 0)
            raise_max_logit(p, head, highest);
    }
};

__global__ void __launch_bounds__(QUERIES *WARP, 2) attention_simt(const __grid_constant__ gw_attention_problem p)
{
    __shared__ float queries[QUERIES][MAX_HEAD_SIZE];
    const int warp = warp_index();
    admit_next_kernel();
    wait_for_previous_kernel();
    clear_padding(p, int64_t{blockIdx.x} * QUERIES + warp, int64_t{gridDim.x} * QUERIES);
    for (int64_t item = blockIdx.x; item < gw_query_slots(&p, QUERIES) * p.heads; item += gridDim.x) {
        const gw_query_tile tile = gw_query_tile_of(&p, item / p.heads, QUERIES);
        if (tile.queries.first + warp < tile.queries.end)
            query_work{p, tile.sequence, tile.queries.first + warp, static_cast<int>(item % p.heads), queries[warp]}
                .run();
    }
}

} // namespace

gw_status gw_attention_cuda_simt(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &problem = call->problem.attention;
    const int64_t blocks = gw_min(gw_query_slots(&problem, QUERIES) * problem.heads, INT32_MAX);
    return launch(stream, attention_simt, {dim3(blocks), QUERIES * WARP, 0, 0}, problem, err);
}
