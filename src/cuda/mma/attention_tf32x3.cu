/* Fused FP32 attention over packed sequences, at FP32 accuracy, on mma.sync: each product is three in TF32.
 *
 * Work    A block takes one head of 64 queries; a warp takes 16 of them and walks the keys 32 at a time.
 *
 * Shared  2 stages x (K, V) x 32 keys x (D + 4) floats, filled by cp.async. The padding makes both K's and V's
 *         fragment reads free of bank conflicts.
 *
 * Keys    A lane holds the scores of keys 2q and 2q + 1, where the A operand wants columns q and q + 4. Reading V's
 *         rows in that same order saves every shuffle.
 *
 * Sums    Tensor cores truncate as they accumulate, so small terms go first, and each block's P V is added to the
 *         output outside them.
 *
 * Pages   A sequence's keys are its own tokens, or all in one page: that is a decoder's prompt on its source.
 *
 * Edges   Keys past the end of the sequence are filled with zeros, and masked. */
#include "cuda/sequences.cuh"
#include "cuda/softmax.cuh"

namespace
{

constexpr int QUERIES = 64;
constexpr int KEYS = 32;
constexpr int THREADS = 4 * WARP;

__device__ __forceinline__ void multiply(float *sums, const uint32_t *a, float b0, float b1)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

struct split_fragment {
    uint32_t high[4], low[4];
};

__device__ __forceinline__ split_fragment split(const float (&values)[4])
{
    split_fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; i++)
        split_tf32(values[i], fragment.high[i], fragment.low[i]);
    return fragment;
}

template <int D>
struct key_block {
    float k[KEYS][D + 4], v[KEYS][D + 4];
};

struct key_range {
    int page, start, length;
};

__device__ __forceinline__ key_range keys_of(const gw_attention_problem &p, const query_tile &tile)
{
    if (p.lookup.kind == GW_CONTIGUOUS)
        return {0, tile.start, tile.length};
    const int64_t sequence = gw_find_packed(p.queries.offsets, p.sequences, tile.start, 1, 0);
    return {gw_clamp(p.lookup.table[sequence * p.lookup.table_stride], 0, p.lookup.choices - 1), 0,
            static_cast<int>(p.keys.rows)};
}

template <int D>
__device__ __forceinline__ void start_copy(float (&to)[KEYS][D + 4], const gw_heads &heads, const key_range &range,
                                           int first_key, int head)
{
#pragma unroll
    for (int first = 0; first < KEYS * D / 4; first += THREADS) {
        int key = (first + static_cast<int>(threadIdx.x)) / (D / 4);
        int channel = static_cast<int>(threadIdx.x) % (D / 4) * 4;
        const float *from = head_at<float>(heads, range.start + min(first_key + key, range.length - 1), head) +
                            range.page * heads.batch_stride + channel;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&to[key][channel])),
                     "l"(from), "r"(first_key + key < range.length ? 16 : 0)
                     : "memory");
    }
}

template <int D>
__device__ __forceinline__ void score(float (&scores)[KEYS / 2], const float (&q)[D / 8][4], const key_block<D> &block)
{
    const int lane = lane_index();
    float small[KEYS / 2] = {};
#pragma unroll
    for (int step = 0; step < D / 8; step++) {
        split_fragment a = split(q[step]);
#pragma unroll
        for (int column = 0; column < KEYS / 8; column++) {
            const float *k = &block.k[8 * column + lane / 4][8 * step + lane % 4];
            multiply(small + 4 * column, a.low, k[0], k[4]);
            multiply(scores + 4 * column, a.high, k[0], k[4]);
            multiply(small + 4 * column, a.high, below_tf32(k[0]), below_tf32(k[4]));
        }
    }
#pragma unroll
    for (int v = 0; v < KEYS / 2; v++)
        scores[v] += small[v];
}

template <int D>
__device__ __forceinline__ void add_values(float (&out)[D / 2], const float (&shrink)[2],
                                           const float (&weights)[KEYS / 2], const key_block<D> &block)
{
    const int lane = lane_index();
    split_fragment a[KEYS / 8];
#pragma unroll
    for (int step = 0; step < KEYS / 8; step++)
        a[step] = split({weights[4 * step], weights[4 * step + 2], weights[4 * step + 1], weights[4 * step + 3]});
#pragma unroll
    for (int column = 0; column < D / 8; column++) {
        float sums[4] = {};
        float v[KEYS / 8][2];
#pragma unroll
        for (int step = 0; step < KEYS / 8; step++) {
            v[step][0] = block.v[8 * step + lane % 4 * 2][8 * column + lane / 4];
            v[step][1] = block.v[8 * step + lane % 4 * 2 + 1][8 * column + lane / 4];
            multiply(sums, a[step].low, v[step][0], v[step][1]);
            multiply(sums, a[step].high, below_tf32(v[step][0]), below_tf32(v[step][1]));
        }
#pragma unroll
        for (int step = 0; step < KEYS / 8; step++)
            multiply(sums, a[step].high, v[step][0], v[step][1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[4 * column + i] = out[4 * column + i] * shrink[i / 2] + sums[i];
    }
}

template <int D>
__global__ void __launch_bounds__(THREADS, 2) attention_tf32x3(const gw_attention_problem p)
{
    __shared__ __align__(16) key_block<D> blocks[2];
    const int lane = lane_index();
    const int head = static_cast<int>(blockIdx.x) % p.heads;
    admit_next_kernel();
    wait_for_previous_kernel();
    const query_tile tile = find_query_tile<QUERIES>(p, static_cast<int>(blockIdx.x) / p.heads);
    if (tile.first_query >= tile.length)
        return;
    const key_range range = keys_of(p, tile);
    const int keys = p.causal ? min(range.length, tile.first_query + QUERIES) : range.length;
    const int first_row = tile.first_query + 16 * warp_index() + lane / 4;
    auto start_block = [&](int key) {
        start_copy<D>(blocks[key / KEYS % 2].k, p.k, range, key, head);
        start_copy<D>(blocks[key / KEYS % 2].v, p.v, range, key, head);
    };
    start_block(0);

    float q[D / 8][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float *row = head_at<float>(p.q, tile.start + min(first_row + 8 * r, tile.length - 1), head);
#pragma unroll
        for (int i = 0; i < D / 4; i++)
            q[i / 2][i % 2 * 2 + r] = row[4 * i + lane % 4];
    }

    online_softmax softmax;
    float out[D / 2] = {};
    for (int key = 0; key < keys; key += KEYS) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (key + KEYS < keys)
            start_block(key + KEYS);
        float scores[KEYS / 2] = {};
        float shrink[2];
        score<D>(scores, q, blocks[key / KEYS % 2]);
        if (p.relative.values)
            add_relative_bias(scores, p, head, key - first_row);
        int own = p.causal ? first_row + 1 : range.length;
        mask_scores(scores, {min(own, range.length) - key, min(own + 8, range.length) - key});
        softmax.weigh(scores, p.scale * LOG2_E, shrink);
        add_values<D>(out, shrink, scores, blocks[key / KEYS % 2]);
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        float normaliser = softmax.normaliser(r);
        if (first_row + 8 * r >= tile.length)
            continue;
        float2 *to = reinterpret_cast<float2 *>(head_at<float>(p.out, tile.start + first_row + 8 * r, head)) + lane % 4;
#pragma unroll
        for (int column = 0; column < D / 8; column++)
            to[4 * column] = {out[4 * column + 2 * r] * normaliser, out[4 * column + 2 * r + 1] * normaliser};
    }
}

} // namespace

gw_status gw_attention_mma_tf32x3(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &problem = call->problem.attention;
    launch_shape shape = {{}, THREADS, 0, 0};
    GW_TRY(attention_grid(problem, QUERIES, &shape.grid, err));
    return launch(stream, problem.head_size == 32 ? attention_tf32x3<32> : attention_tf32x3<64>, shape, problem, err);
}
