/* Fused 16-bit attention over packed sequences, for heads of 32 and 64 channels.
 *
 * At these sizes a score's exponential costs as much as its products. Instead of pipelining within a warpgroup, the
 * kernel keeps registers low enough for five groups a multiprocessor, which fill each other's gaps.
 *
 * Work    A block is a warpgroup, which takes one head of 64 queries and walks the keys in blocks.
 *         Where there are too few tiles to fill the GPU, a block has several groups, which take the blocks of keys
 *         in turn; the first merges their results in order.
 *         There is no loading warp: the last warp to finish with a stage refills it.
 *
 * Shared  offset  bytes                      holds                                        written by  read by
 *              0  2K                         barriers, readers[], the groups' statistics
 *             2K  64 x D x 2                 Q, swizzled                                  TMA         wgmma
 *           then  stages x 2 x KEYS x D x 2  K and V, swizzled; last, a group's O         TMA         wgmma
 *
 * Block   wait K -> S = Q K^T -> bias, mask -> softmax -> wait V -> O += P V, with P in registers
 *
 * Edges   TMA fills with zeros past the end of the sequence (see map_heads), so no NaN there reaches a product.
 *         A short last block uses a narrower product. */
#include "cuda/sequences.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/softmax.cuh"
#include "problem/sm90_attention_shapes.h"

namespace
{

constexpr int QUERIES = GW_SM90_ATTENTION_QUERIES;
constexpr int MAX_STAGES = GW_SM90_ATTENTION_MAX_GROUPS;

struct attention_arguments {
    CUtensorMap q_map, k_map, v_map;
    gw_attention_problem attention;
    float scale_log2;
    int stages; /* a multiple of the groups that divide the keys */
};

struct header {
    uint64_t q_full, k_full[MAX_STAGES], v_full[MAX_STAGES];
    unsigned readers[MAX_STAGES];                 /* the warps that have finished with each stage */
    float4 statistics[MAX_STAGES - 1][GROUP / 4]; /* of each quad of the further key groups: two peaks, two sums */
};

static_assert(sizeof(header) <= GW_SM90_ATTENTION_HEADER_BYTES);

/* TMA clips only at a tensor's edge, so tokens get two axes with one stride: a window `rows` long, and its position.
 * A box that starts n rows before the window's end has n real rows and then zeros, wherever the window is. Positions
 * name the window's end, so the base lies a window before the data; nothing is read there. */
gw_status map_heads(CUtensorMap *map, const gw_attention_problem &attention, const gw_heads &heads, int rows,
                    gw_error *err)
{
    const gw_axis axes[] = {{attention.head_size, 1, attention.head_size},
                            {rows, heads.token_stride, rows},
                            {attention.queries.rows + 1, heads.token_stride, 1},
                            {attention.heads, heads.head_stride, 1}};
    const char *base =
        static_cast<const char *>(heads.data) - rows * heads.token_stride * gw_dtype_size(attention.dtype);
    return gw_tensor_map(map, base, attention.dtype, axes, GW_COUNT(axes), err);
}

template <int ROWS, int ROW_BYTES>
__device__ __forceinline__ void load_tokens(uint32_t to, const uint64_t &full, const CUtensorMap &map,
                                            const query_tile &tile, int first, int head)
{
    int real = min(ROWS, tile.length - first);
    barrier_expect(shared_address(&full), ROWS * ROW_BYTES);
    load_box(to, shared_address(&full), {map}, {0, ROWS - real, tile.start + first + real, head});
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

template <typename T, int D, int KEYS, int KEY_GROUPS, bool BIASED>
struct attention_block {
    static constexpr int ROW_BYTES = 2 * D;
    static constexpr int KEY_BYTES = KEYS * ROW_BYTES;

    const attention_arguments &a;
    header *barriers;
    uint32_t queries, ring;
    query_tile tile;
    int head, warp; /* the warp counts within its group */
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
        const tile_descriptor<ROW_BYTES> q(queries);
        const tile_descriptor<ROW_BYTES> k(ring + at.stage * 2 * KEY_BYTES);
        float scores[WIDTH / 2];
        barrier_wait(shared_address(&barriers->k_full[at.stage]), at.parity);
        products_begin();
#pragma unroll
        for (int step = 0; step < ROW_BYTES; step += STEP_BYTES)
            multiply<T>(scores, q.at(step), k.at(step), step > 0);
        products_commit();
        products_wait<0>();
        pin(scores);

        if constexpr (BIASED)
            add_relative_bias(scores, a.attention, head, first_key - first_row());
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
            multiply_registers<T>(out, weights + 4 * step, k.at(KEY_BYTES + step * 16 * ROW_BYTES), true);
        products_commit();
        products_wait<0>();
        pin(out);
    }

    __device__ __forceinline__ void leave_stage(int stage, int next_key) const
    {
        constexpr unsigned LAST_WARP = GROUP / WARP - 1;
        if (elect_lane() && atomicInc(&barriers->readers[stage], LAST_WARP) == LAST_WARP)
            load_keys(stage, next_key);
        __syncwarp();
    }

    __device__ __forceinline__ void attend_all(int keys, int key_group)
    {
        const int seen_by_all = a.attention.causal ? tile.first_query : tile.length;
        ring_position at = {key_group, 0};
#pragma unroll 1
        for (int key = key_group * KEYS; key < keys; key += KEY_GROUPS * KEYS) {
            if (key + KEYS <= seen_by_all)
                attend<KEYS, false>(at, key);
            else if (keys - key > KEYS / 2)
                attend<KEYS, true>(at, key);
            else if (keys - key > KEYS / 4)
                attend<KEYS / 2, true>(at, key);
            else
                attend<KEYS / 4, true>(at, key);
            if (key + a.stages * KEYS < keys)
                leave_stage(at.stage, key + a.stages * KEYS);
            at.stage += KEY_GROUPS;
            if (at.stage >= a.stages)
                at = {key_group, at.parity ^ 1};
        }
    }

    __device__ __forceinline__ uint32_t partial_output(int key_group) const
    {
        return ring + key_group * 2 * KEY_BYTES + (warp * WARP + lane_index()) * 16;
    }

    __device__ __forceinline__ void hand_over(int key_group, int key_groups) const
    {
        float4 statistics = {softmax.peak[0], softmax.peak[1], lanes_sum<4>(softmax.sum[0]),
                             lanes_sum<4>(softmax.sum[1])};
        /* The group's first stage is free once all its warps are here. */
        sync_threads(1 + key_group, GROUP);
#pragma unroll
        for (int i = 0; i < D / 8; i++)
            *shared_pointer<float4>(partial_output(key_group) + i * GROUP * 16) = {out[4 * i], out[4 * i + 1],
                                                                                   out[4 * i + 2], out[4 * i + 3]};
        if (lane_index() % 4 == 0)
            barriers->statistics[key_group - 1][8 * warp + lane_index() / 4] = statistics;
        sync_threads(1, key_groups * GROUP);
    }

    __device__ __forceinline__ void merge(int key_groups)
    {
        sync_threads(1, key_groups * GROUP);
#pragma unroll 1
        for (int key_group = 1; key_group < key_groups; key_group++) {
            float theirs[D / 2];
            float statistics[4];
            read_shared(statistics, shared_address(&barriers->statistics[key_group - 1][8 * warp + lane_index() / 4]));
            read_shared(theirs, partial_output(key_group), GROUP * 16);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float2 factors = softmax.merge(r, statistics[r], statistics[2 + r]);
#pragma unroll
                for (int i = 0; i < D / 4; i++) {
                    int v = i / 2 * 4 + 2 * r + i % 2;
                    out[v] = out[v] * factors.x + theirs[v] * factors.y;
                }
            }
        }
    }

    __device__ __forceinline__ void store() const
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float normaliser = softmax.normaliser(r);
            int row = first_row() + 8 * r;
            uint4 *to =
                reinterpret_cast<uint4 *>(head_at<T>(a.attention.out, tile.start + row, head)) + lane_index() % 4;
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

/* The blocks for which a multiprocessor must have registers. A bias takes more of them. */
constexpr int resident_blocks(int key_groups, bool biased)
{
    if (key_groups > 1)
        return 1;
    return biased ? 3 : 5;
}

template <typename T, int D, int KEYS, int KEY_GROUPS, bool BIASED>
__global__ void __launch_bounds__((GROUP * KEY_GROUPS), resident_blocks(KEY_GROUPS, BIASED))
    attention(const __grid_constant__ attention_arguments a)
{
    const uint32_t shared = shared_base();
    header *barriers = shared_pointer<header>(shared);
    const uint32_t queries = shared + GW_SM90_ATTENTION_HEADER_BYTES;
    const int warp = warp_index();
    const int slot = static_cast<int>(blockIdx.x) / a.attention.heads;
    const int head = static_cast<int>(blockIdx.x) - slot * a.attention.heads;

    if (warp == 0 && elect_lane()) {
        barrier_init<1 + 2 * MAX_STAGES>(shared_address(barriers), 1);
#pragma unroll
        for (unsigned &count : barriers->readers)
            count = 0;
        publish_barriers();
    } else if (warp == 1 && elect_lane()) {
        prefetch_map(a.q_map);
        prefetch_map(a.k_map);
        prefetch_map(a.v_map);
    }
    if (!a.attention.constant_offsets)
        wait_for_previous_kernel();
    const query_tile tile = find_query_tile<QUERIES>(a.attention, slot);
    const int keys = a.attention.causal ? min(tile.length, tile.first_query + QUERIES) : tile.length;
    const int key_groups = KEY_GROUPS > 1 ? min(KEY_GROUPS, (keys + KEYS - 1) / KEYS) : 1;
    const int key_group = KEY_GROUPS > 1 ? warp / 4 : 0;
    attention_block<T, D, KEYS, KEY_GROUPS, BIASED> block = {a,    barriers, queries, queries + QUERIES * 2 * D,
                                                             tile, head,     warp % 4};
    __syncthreads();
    wait_for_previous_kernel();
    if (tile.first_query >= tile.length || key_group >= key_groups)
        return;

    /* What the first product needs goes out first, from different warps. The rest would only delay it. */
    if (warp == 0 && elect_lane())
        load_tokens<QUERIES, 2 * D>(queries, barriers->q_full, a.q_map, tile, tile.first_query, head);
    else if (block.warp == 1 && elect_lane())
        block.load_keys(key_group, key_group * KEYS);
    __syncwarp();
    admit_next_kernel();
    barrier_wait(shared_address(&barriers->q_full), 0);
    if (warp == 2 && elect_lane()) {
#pragma unroll 1
        for (int stage = key_groups; stage < a.stages && stage * KEYS < keys; stage++)
            block.load_keys(stage, stage * KEYS);
    }
    __syncwarp();

    block.attend_all(keys, key_group);
    if (key_group > 0) {
        block.hand_over(key_group, key_groups);
        return;
    }
    if (key_groups > 1)
        block.merge(key_groups);
    block.store();
}

using attention_kernel = void (*)(attention_arguments);

template <typename T>
attention_kernel kernel_for(const gw_attention_problem &problem, const gw_tactic &tactic)
{
    const bool narrow = problem.head_size == 32;
    if (problem.relative.values)
        return narrow ? attention<T, 32, 64, 1, true> : attention<T, 64, 64, 1, true>;
#define TILE(keys, groups)                                                                                             \
    if (tactic.tile_n == (keys) && tactic.cluster == (groups))                                                         \
        return narrow ? attention<T, 32, keys, groups, false> : attention<T, 64, keys, groups, false>;
    GW_SM90_ATTENTION_TILES(TILE)
    return nullptr;
}

} // namespace

gw_status gw_attention_sm90(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_attention_problem &problem = call->problem.attention;
    const gw_tactic &tactic = call->tactic;
    attention_kernel kernel = (problem.dtype == GW_F16 ? kernel_for<f16> : kernel_for<bf16>)(problem, tactic);
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90 attention has no %d x %d tile", tactic.tile_m, tactic.tile_n);
    attention_arguments a = {};
    GW_TRY(map_heads(&a.q_map, problem, problem.q, tactic.tile_m, err));
    GW_TRY(map_heads(&a.k_map, problem, problem.k, tactic.tile_n, err));
    GW_TRY(map_heads(&a.v_map, problem, problem.v, tactic.tile_n, err));
    a.attention = problem;
    a.scale_log2 = problem.scale * LOG2_E;
    a.stages = tactic.stages;
    launch_shape shape = {{}, tactic.cluster * GROUP, gw_sm90_attention_shared_bytes(tactic, problem.head_size), 0};
    GW_TRY(attention_grid(problem, tactic.tile_m, &shape.grid, err));
    return launch(stream, kernel, shape, a, err);
}
