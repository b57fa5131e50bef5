/* Fused 16-bit attention over packed sequences, for heads of 32 and 64 channels.
 *
 * At these sizes a score's exponential costs as much as its products. Instead of pipelining within a warpgroup, the
 * kernel keeps registers low enough for four groups a multiprocessor, which fill each other's gaps.
 *
 * Work    A block takes one head of one tile of queries; a warpgroup takes 64 of them and walks the keys in blocks.
 *         There is no loading warp: the last warp to finish with a stage refills it.
 *
 * Shared  offset  bytes                     holds                        written by  read by
 *              0  1K                        barriers, readers[]
 *             1K  QUERIES x D x 2           Q, swizzled                  TMA         wgmma
 *           then  stages x 2 x KEYS x D x 2 K and V, swizzled            TMA         wgmma
 *
 * Block   wait K -> S = Q K^T -> mask -> softmax -> wait V -> O += P V, with P in registers
 *
 * Edges   TMA fills with zeros past the end of the sequence (see map_heads), so no NaN there reaches a product.
 *         A short last block uses a narrower product, and a group with no queries leaves at once. */
#include "cuda/sequences.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/softmax.cuh"
#include "problem/sm90_shapes.h"

namespace
{

struct attention_arguments {
    CUtensorMap q_map, k_map, v_map;
    gw_attention_problem attention;
    float scale_log2;
    int stages;
    int knob;
};

struct header {
    uint64_t q_full, k_full[GW_SM90_MAX_STAGES], v_full[GW_SM90_MAX_STAGES];
    unsigned readers[GW_SM90_MAX_STAGES]; /* the warps that have finished with each stage */
};

/* TMA clips only at a tensor's edge, so tokens get two axes with one stride: a window `rows` long, and its position.
 * A box that starts n rows before the window's end has n real rows and then zeros, wherever the window is. Positions
 * name the window's end, so the base lies a window before the data; nothing is read there. */
gw_status map_heads(CUtensorMap *map, const gw_attention_problem &attention, const gw_heads &heads, int rows, gw_error *err)
{
    const gw_axis axes[] = {{attention.head_size, 1, attention.head_size},
                            {rows, heads.token_stride, rows},
                            {attention.tokens + 1, heads.token_stride, 1},
                            {attention.heads, heads.head_stride, 1}};
    const char *base = static_cast<const char *>(heads.data) - rows * heads.token_stride * gw_dtype_size(attention.dtype);
    return gw_tensor_map(map, base, attention.dtype, axes, GW_COUNT(axes), err);
}

template <int ROWS, int ROW_BYTES>
__device__ __forceinline__ void load_tokens(uint32_t to, const uint64_t &full, const CUtensorMap &map, const query_tile &tile, int first, int head)
{
    int real = min(ROWS, tile.length - first);
    barrier_expect(shared_address(&full), ROWS * ROW_BYTES);
    load_box(to, shared_address(&full), map, 0, ROWS - real, tile.start + first + real, head);
}

/* Lane q of a quad ends with word q of each of the quad's lanes. */
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4])
{
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
        bool upper = (lane_index() & distance) != 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if ((i & distance) == 0) {
                uint32_t received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + distance], distance);
                words[i] = upper ? received : words[i];
                words[i + distance] = upper ? words[i + distance] : received;
            }
        }
    }
}

template <typename T, int D, int QUERIES, int KEYS>
struct attention_block {
    static constexpr int ROW_BYTES = 2 * D;
    static constexpr int KEY_BYTES = KEYS * ROW_BYTES;

    const attention_arguments &a;
    header *barriers;
    uint32_t queries, ring;
    query_tile tile;
    int head, warp;
    online_softmax softmax;
    float out[D / 2];

    __device__ __forceinline__ int first_row() const
    {
        return tile.first_query + 16 * warp + lane_index() / 4;
    }

    __device__ __forceinline__ void load_keys(int stage, int first_key) const
    {
        uint32_t to = ring + stage * 2 * KEY_BYTES;
        load_tokens<KEYS, ROW_BYTES>(to, barriers->k_full[stage], a.k_map, tile, first_key, head);
        load_tokens<KEYS, ROW_BYTES>(to + KEY_BYTES, barriers->v_full[stage], a.v_map, tile, first_key, head);
    }

    template <int WIDTH, bool MASKED>
    __device__ __forceinline__ void attend(ring_position at, int first_key)
    {
        uint64_t q = tile_descriptor<ROW_BYTES>(queries + warp / 4 * 64 * ROW_BYTES);
        uint64_t k = tile_descriptor<ROW_BYTES>(ring + at.stage * 2 * KEY_BYTES);
        float scores[WIDTH / 2];
        barrier_wait(shared_address(&barriers->k_full[at.stage]), at.parity);
        products_begin();
#pragma unroll
        for (int step = 0; step < ROW_BYTES; step += STEP_BYTES)
            multiply<T>(scores, q + step / 16, k + step / 16, step > 0);
        products_commit();
        products_wait<0>();
        pin(scores);

        if constexpr (MASKED) {
            int own = a.attention.causal ? first_row() + 1 : tile.length;
            mask_scores(scores, {min(own, tile.length) - first_key, min(own + 8, tile.length) - first_key});
        }
        float shrink[2];
        uint32_t weights[WIDTH / 4];
        softmax.weigh(scores, a.scale_log2, shrink);
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++)
            weights[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
        for (int v = 0; v < D / 2; v++)
            out[v] *= shrink[v / 2 % 2];
        pin(weights);
        pin(out);

        barrier_wait(shared_address(&barriers->v_full[at.stage]), at.parity);
        products_begin();
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++)
            multiply_registers<T>(out, weights + 4 * step, k + (KEY_BYTES + step * 16 * ROW_BYTES) / 16, true);
        products_commit();
        products_wait<0>();
        pin(out);
    }

    __device__ __forceinline__ void leave_stage(int stage, int next_key, int warps) const
    {
        if (elect_lane() && atomicInc(&barriers->readers[stage], warps - 1) == warps - 1)
            load_keys(stage, next_key);
        __syncwarp();
    }

    __device__ __forceinline__ void attend_all(int keys, int warps)
    {
        int seen_by_all = a.attention.causal ? tile.first_query : tile.length;
        ring_position at = {0, 0};
        barrier_wait(shared_address(&barriers->q_full), 0);
#pragma unroll 1
        for (int key = 0; key < keys; key += KEYS, advance(at, a.stages)) {
            if (key + KEYS <= seen_by_all)
                attend<KEYS, false>(at, key);
            else if (keys - key > KEYS / 2)
                attend<KEYS, true>(at, key);
            else if (keys - key > KEYS / 4)
                attend<KEYS / 2, true>(at, key);
            else
                attend<KEYS / 4, true>(at, key);
            if (key + a.stages * KEYS < keys)
                leave_stage(at.stage, key + a.stages * KEYS, warps);
        }
    }

    __device__ __forceinline__ void store() const
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float normaliser = softmax.normaliser(r);
            int row = first_row() + 8 * r;
            uint4 *to = reinterpret_cast<uint4 *>(head_at<T>(a.attention.out, tile.start + row, head)) + lane_index() % 4;
#pragma unroll
            for (int chunk = 0; chunk < D / 32; chunk++) {
                uint32_t words[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    int v = 16 * chunk + 4 * i + 2 * r;
                    words[i] = pack<T>(out[v] * normaliser, out[v + 1] * normaliser);
                }
                transpose_in_quad(words);
                if (row < tile.length)
                    to[4 * chunk] = {words[0], words[1], words[2], words[3]};
            }
        }
    }
};

template <typename T, int D, int QUERIES, int KEYS>
__global__ void __launch_bounds__(2 * QUERIES, 256 / QUERIES) attention(const __grid_constant__ attention_arguments a)
{
    extern __shared__ __align__(1024) char shared[];
    header *barriers = reinterpret_cast<header *>(shared);
    const uint32_t queries = shared_address(shared + GW_SM90_HEADER_BYTES);
    const int warp = warp_index();
    const int slot = static_cast<int>(blockIdx.x) / a.attention.heads;
    const int head = static_cast<int>(blockIdx.x) - slot * a.attention.heads;

    if (!(a.knob & 32))
        admit_next_kernel();
    if (warp == 0) {
        int lane = lane_index();
        if (lane < a.stages) {
            barrier_init(shared_address(&barriers->k_full[lane]), 1);
            barrier_init(shared_address(&barriers->v_full[lane]), 1);
            barriers->readers[lane] = 0;
        }
        if (lane == 0)
            barrier_init(shared_address(&barriers->q_full), 1);
        publish_barriers();
    } else if (warp == 1 && elect_lane()) {
        prefetch_map(a.q_map);
        prefetch_map(a.k_map);
        prefetch_map(a.v_map);
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (a.knob & 32)
        admit_next_kernel();

    const query_tile tile = find_query_tile<QUERIES>(a.attention, slot);
    const int groups = min(QUERIES / 64, (tile.length - tile.first_query + 63) / 64);
    if (warp / 4 >= groups)
        return;
    const int keys = a.attention.causal ? min(tile.length, tile.first_query + QUERIES) : tile.length;
    attention_block<T, D, QUERIES, KEYS> block = {a, barriers, queries, queries + QUERIES * 2 * D, tile, head, warp};
    if (warp == 0 && elect_lane()) {
        load_tokens<QUERIES, 2 * D>(queries, barriers->q_full, a.q_map, tile, tile.first_query, head);
#pragma unroll 1
        for (int stage = 0; stage < a.stages && stage * KEYS < keys; stage++)
            block.load_keys(stage, stage * KEYS);
    }
    __syncwarp();
    block.attend_all(keys, 4 * groups);
    block.store();
}

using attention_kernel = void (*)(attention_arguments);

template <typename T>
attention_kernel kernel_for(int head_size, const gw_tactic &tactic)
{
#define TILE(queries, keys) \
    if (tactic.tile_m == (queries) && tactic.tile_n == (keys)) \
        return head_size == 32 ? attention<T, 32, queries, keys> : attention<T, 64, queries, keys>;
    GW_SM90_ATTENTION_TILES(TILE)
    return nullptr;
}

} // namespace

gw_status gw_attention_sm90(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &problem = call->problem.attention;
    const gw_tactic &tactic = call->tactic;
    attention_kernel kernel = (problem.dtype == GW_F16 ? kernel_for<f16> : kernel_for<bf16>)(problem.head_size, tactic);
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90 attention has no %d x %d tile", tactic.tile_m, tactic.tile_n);
    attention_arguments a = {};
    GW_TRY(map_heads(&a.q_map, problem, problem.q, tactic.tile_m, err));
    GW_TRY(map_heads(&a.k_map, problem, problem.k, tactic.tile_n, err));
    GW_TRY(map_heads(&a.v_map, problem, problem.v, tactic.tile_n, err));
    a.attention = problem;
    a.scale_log2 = problem.scale * LOG2_E;
    a.stages = tactic.stages;
    a.knob = getenv("GW_KNOBS") ? atoi(getenv("GW_KNOBS")) : 0;
    launch_shape shape = {{}, 2 * tactic.tile_m, gw_sm90_attention_shared_bytes(tactic, problem.head_size), 0};
    GW_TRY(attention_grid(problem, tactic.tile_m, &shape.grid, err));
    return launch(stream, kernel, shape, a, err);
}
