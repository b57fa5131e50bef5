/* The attention that takes any type, alignment and head size to 256 on any GPU, without tensor cores.
 *
 * Work    A block takes one head of 8 queries, a warp one query. The warp walks the keys 32 at a time: first a lane
 *         scores one key, then the lanes divide the channels to add up the weighted values.
 * Shared  Each warp's query, [8][256] floats. */
#include "cuda/sequences.cuh"
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int QUERIES = 8;
constexpr int MAX_HEAD_SIZE = 256;
constexpr int LANE_CHANNELS = MAX_HEAD_SIZE / WARP;

/* One head's rows, from the start of the sequence. */
__device__ __forceinline__ gw_matrix rows_of(const gw_heads &heads, gw_dtype dtype, int start, int head)
{
    gw_matrix all = {heads.data, heads.token_stride, dtype};
    return {gw_matrix_at(all, start, head * heads.head_stride), heads.token_stride, dtype};
}

__device__ __forceinline__ float dot(const float *query, const gw_matrix &k, int key, int head_size)
{
    float sum = 0;
    for (int channel = 0; channel < head_size; channel += OCTET) {
        octet part = read_octet(k, key, channel, head_size);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            sum += query[channel + i] * part.values[i];
    }
    return sum;
}

__global__ void __launch_bounds__(QUERIES *WARP, 2) attention_simt(const gw_attention_problem p)
{
    __shared__ float queries[QUERIES][MAX_HEAD_SIZE];
    const int lane = lane_index();
    const int head = static_cast<int>(blockIdx.x) % p.heads;
    float *query = queries[warp_index()];
    admit_next_kernel();
    wait_for_previous_kernel();
    const query_tile tile = find_query_tile<QUERIES>(p, static_cast<int>(blockIdx.x) / p.heads);
    const int row = tile.first_query + warp_index();
    if (row >= tile.length)
        return;
    const int keys = p.causal ? row + 1 : tile.length;
    const gw_matrix q = rows_of(p.q, p.dtype, tile.start, head);
    const gw_matrix k = rows_of(p.k, p.dtype, tile.start, head);
    const gw_matrix v = rows_of(p.v, p.dtype, tile.start, head);
    for (int channel = lane; channel < MAX_HEAD_SIZE; channel += WARP)
        query[channel] = channel < p.head_size ? read_element(q.data, p.dtype, row * q.stride + channel) : 0;
    __syncwarp();

    float peak = -INFINITY;
    float sum = 0;
    float out[LANE_CHANNELS] = {};
    for (int first = 0; first < keys; first += WARP) {
        float score = first + lane < keys ? p.scale * dot(query, k, first + lane, p.head_size) : -INFINITY;
        if (p.relative.values)
            score += gw_relative_bias_at(p.relative, head, first + lane - row);
        float raised = fmaxf(peak, lanes_max<WARP>(score));
        float shrink = expf(peak - raised);
        float weight = expf(score - raised);
        peak = raised;
        sum = sum * shrink + lanes_sum<WARP>(weight);
#pragma unroll
        for (float &value : out)
            value *= shrink;
        for (int key = first; key < min(keys, first + WARP); key++) {
            float keys_weight = __shfl_sync(ALL_LANES, weight, key - first);
#pragma unroll
            for (int i = 0; i < LANE_CHANNELS; i++)
                if (i * WARP + lane < p.head_size)
                    out[i] += keys_weight * read_element(v.data, p.dtype, key * v.stride + i * WARP + lane);
        }
    }
    const gw_matrix y = rows_of(p.out, p.dtype, tile.start, head);
#pragma unroll
    for (int i = 0; i < LANE_CHANNELS; i++)
        if (i * WARP + lane < p.head_size)
            write_element(y.data, p.dtype, row * y.stride + i * WARP + lane, out[i] / sum);
}

} // namespace

gw_status gw_attention_cuda_simt(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &problem = call->problem.attention;
    launch_shape shape = {{}, QUERIES * WARP, 0, 0};
    GW_TRY(attention_grid(problem, QUERIES, &shape.grid, err));
    return launch(stream, attention_simt, shape, problem, err);
}
