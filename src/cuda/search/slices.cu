/* The search's pass over the logits. A block takes one slice of a row, a tile at a time; up to 65,536 tokens a row,
 * there is one tile. A thread holds 8 neighbouring logits, and a byte of each of the tile's sets of tokens.
 *
 * To select the best n tokens, teams of 4 threads take their maxima. The n-th highest of those is a bound that few more
 * than n tokens reach. These go on a list, in any order, and each finds its place by counting the better ones. */
#include "cuda/search/search.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP, HELD = 8, TILE = THREADS * HELD, TEAM = 4;

struct slice_memory {
    input_facts facts;
    uint32_t sets[2][TILE / 32]; /* banned, marked */
    gw_slice_softmax softmax[2][WARPS];
    alignas(float4) float maxima[THREADS / TEAM];
    gw_ranked_token list[TILE + GW_MAX_DEPTH];
    /* For unmarked and for marked tokens: */
    uint32_t bound[2];
    int listed[2];
    gw_ranked_token earlier[2][GW_MAX_DEPTH]; /* the best of the tiles so far */
};

/* Those from `count` on are -inf. */
__device__ __forceinline__ void load_logits(const float *from, int count, float (&logits)[HELD])
{
    if (count >= HELD && reinterpret_cast<uintptr_t>(from) % sizeof(float4) == 0) {
#pragma unroll
        for (int i = 0; i < HELD; i += 4) {
            const float4 four = __ldcg(reinterpret_cast<const float4 *>(from + i));
            logits[i] = four.x, logits[i + 1] = four.y, logits[i + 2] = four.z, logits[i + 3] = four.w;
        }
    } else {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            logits[i] = i < count ? from[i] : -INFINITY;
    }
}

/* The highest is the warp's, and the total the thread's. */
__device__ __forceinline__ void add_to_softmax(gw_slice_softmax &softmax, const float (&logits)[HELD])
{
    float highest = softmax.highest;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        highest = fmaxf(highest, logits[i]);
    highest = warp_highest(highest);
    float total = softmax.total * __expf(softmax.highest - highest);
#pragma unroll
    for (int i = 0; i < HELD; i++)
        total += __expf(logits[i] - highest);
    softmax = {highest, total};
}

__device__ __forceinline__ void share_softmax(slice_memory &shared, int group, gw_slice_softmax softmax)
{
    const float total = warp_total(softmax.total);
    if (lane_index() == 0)
        shared.softmax[group][threadIdx.x / WARP] = {softmax.highest, total};
}

/* Adds the `wanted` logits to the warp's part, which stays in shared memory from tile to tile. */
__device__ __forceinline__ void add_wanted(slice_memory &shared, int group, const float (&logits)[HELD],
                                           uint32_t wanted, bool first_tile)
{
    gw_slice_softmax softmax = first_tile ? gw_slice_softmax{-FLT_MAX, 0.0F} : shared.softmax[group][warp_index()];
    softmax.total = lane_index() == 0 ? softmax.total : 0.0F;
    float masked[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        masked[i] = wanted >> i & 1 ? logits[i] : -INFINITY;
    add_to_softmax(softmax, masked);
    __syncwarp();
    share_softmax(shared, group, softmax);
}

/* A bit for each of the thread's tokens. */
__device__ __forceinline__ uint32_t tokens_within(gw_token_range range, int first_token)
{
    const int first = min(max(range.first - first_token, 0), HELD), end = min(max(range.end - first_token, 0), HELD);
    return ((1U << end) - 1) & (~0U << first);
}

__device__ __forceinline__ float find_bound(slice_memory &shared, int group, float highest, int depth)
{
    const int member = threadIdx.x % TEAM;
    highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
    if (member == 0)
        shared.maxima[threadIdx.x / TEAM] = highest;
    __syncthreads();
    int higher = 0;
#pragma unroll
    for (int i = 0; i < THREADS / TEAM / 4; i += TEAM) {
        const float4 four = reinterpret_cast<const float4 *>(shared.maxima)[i + member];
        higher += (four.x > highest) + (four.y > highest) + (four.z > highest) + (four.w > highest);
    }
    higher += __shfl_xor_sync(ALL_LANES, higher, 1);
    higher += __shfl_xor_sync(ALL_LANES, higher, 2);
    if (member == 0 && higher < depth)
        atomicMin(&shared.bound[group], gw_ordered(highest));
    __syncthreads();
    return fmaxf(gw_unordered(shared.bound[group]), -FLT_MAX);
}

/* Lists the best `depth` of the `wanted` tokens, and a few more. The block must synchronise afterwards. */
__device__ __forceinline__ void list_best(slice_memory &shared, int group, const float (&logits)[HELD], uint32_t wanted,
                                          int first_token, int depth)
{
    float highest = -INFINITY;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        highest = wanted >> i & 1 ? fmaxf(highest, logits[i]) : highest;
    const float bound = find_bound(shared, group, highest, depth);
    if (highest < bound)
        return;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        wanted &= logits[i] >= bound ? ~0U : ~(1U << i);
    int place = atomicAdd(&shared.listed[group], __popc(wanted));
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (wanted >> i & 1)
            shared.list[place++] = ranked(gw_ordered(logits[i]), first_token + i);
}

__device__ __forceinline__ void list_earlier(slice_memory &shared, int group, int depth)
{
    if (threadIdx.x < depth && order_of(shared.earlier[group][threadIdx.x]))
        shared.list[atomicAdd(&shared.listed[group], 1)] = shared.earlier[group][threadIdx.x];
}

/* Writes the list's best `depth` in order, `stride` apart. Ties can make the list long, so a loser stops counting. */
__device__ __forceinline__ void order_list(const gw_ranked_token *list, int count, int depth, gw_ranked_token *out,
                                           int stride)
{
    constexpr int AT_ONCE = 8;
    if (threadIdx.x >= count && threadIdx.x < depth)
        out[threadIdx.x * stride] = 0;
    for (int index = threadIdx.x; index < count; index += THREADS) {
        const gw_ranked_token mine = list[index];
        int better = 0;
        for (int first = 0; first < count && better < depth; first += AT_ONCE)
#pragma unroll
            for (int other = first; other < first + AT_ONCE; other++)
                better += other < count && list[other] > mine;
        if (better < depth)
            out[better * stride] = mine;
    }
}

__device__ __forceinline__ void store_scores(float *to, gw_scoring scoring, const float (&logits)[HELD],
                                             uint32_t allowed, uint32_t marked)
{
    float scores[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        scores[i] = allowed >> i & 1 ? gw_score(scoring, logits[i], marked >> i & 1) : -INFINITY;
#pragma unroll
    for (int i = 0; i < HELD; i += 4)
        *reinterpret_cast<float4 *>(to + i) = make_float4(scores[i], scores[i + 1], scores[i + 2], scores[i + 3]);
}

__device__ __forceinline__ void clear_for_tile(slice_memory &shared)
{
    if (threadIdx.x < 2 * TILE / 32)
        shared.sets[threadIdx.x % 2][threadIdx.x / 2] = 0;
    if (threadIdx.x < 2) {
        shared.bound[threadIdx.x] = UINT32_MAX;
        shared.listed[threadIdx.x] = 0;
    }
}

__device__ __forceinline__ uint32_t own_byte(const uint32_t *set)
{
    return reinterpret_cast<const uint8_t *>(set)[threadIdx.x];
}

template <bool SAMPLING>
__global__ __launch_bounds__(THREADS, 3) void search_slices(const __grid_constant__ search_arguments arguments)
{
    __shared__ slice_memory shared;
    const gw_search_state &state = arguments.problem.state;
    const gw_search_workspace &workspace = arguments.workspace;
    const int row = blockIdx.x / GW_SLICES, slice = blockIdx.x % GW_SLICES;
    const int input = row / state.shape.beams, beam = row % state.shape.beams;
    const int width = (state.shape.vocabulary + GW_SLICES * HELD - 1) / (GW_SLICES * HELD) * HELD;
    const int begin = slice * width, end = min(begin + width, state.shape.vocabulary), offset = threadIdx.x * HELD;
    const float *source = gw_search_logits(&arguments.problem, input, beam) + offset;
    const int32_t *fact = source_of_fact(state, input, threadIdx.x);
    clear_for_tile(shared);
    wait_for_previous_kernel();
    admit_next_kernel();

    float logits[HELD];
    const float sum = __ldcg(state.sums + row);
    const int clock = __ldcg(state.clocks + row);
    load_logits(source + begin, end - begin - offset, logits);
    fetch_fact(shared.facts, fact);
    __syncthreads();
    if (shared.facts.done || sum == -INFINITY)
        return;

    const gw_search_step step = step_of(state, shared.facts, input);
    const gw_scoring scoring = gw_scoring_of_logits(&step);
    const int depth = gw_search_depth(state.shape, step.options), groups = has_marks(step) ? 2 : 1;
    const bool bans_first = step.options->rules == GW_RULES_OPENAI;
    gw_slice_softmax softmax = {-FLT_MAX, 0.0F};
    for (int tile = begin;; tile += TILE) {
        const gw_token_sets sets = {shared.sets[0], shared.sets[1], tile, max(min(end - tile, TILE), 0)};
        const int held = max(min(sets.count - offset, HELD), 0);
        const bool last = tile + TILE >= end;
        gw_search_sort_tokens(&step, beam, &sets, {static_cast<int>(threadIdx.x), THREADS});
        if (!bans_first) {
            add_to_softmax(softmax, logits);
            share_softmax(shared, 0, softmax);
        }
        __syncthreads();

        uint32_t allowed = ~own_byte(sets.banned) & ((1U << held) - 1), marked = own_byte(sets.marked);
        if (bans_first) {
            const gw_allowed_tokens ranges = gw_clock_allows(step.options, clock, state.shape.vocabulary);
            marked = tokens_within(ranges.timestamps, tile + offset);
            allowed &= marked | tokens_within(ranges.text, tile + offset);
            add_wanted(shared, 0, logits, allowed & ~marked, tile == begin);
            add_wanted(shared, 1, logits, allowed & marked, tile == begin);
            __syncthreads();
        }
        if constexpr (SAMPLING) {
            if (held > 0)
                store_scores(workspace.scores + static_cast<int64_t>(row) * workspace.scores_stride + tile + offset,
                             scoring, logits, allowed, marked);
        } else {
            /* Forced tokens tie, whatever their logits. */
#pragma unroll
            for (int i = 0; i < HELD; i++)
                logits[i] = scoring.forced ? 0.0F : logits[i];
            for (int group = 0; group < groups; group++) {
                const uint32_t others = scoring.forced ? 0 : ~marked;
                list_best(shared, group, logits, allowed & (group ? marked : others), tile + offset, depth);
                if (tile > begin)
                    list_earlier(shared, group, depth);
                __syncthreads();
                order_list(shared.list, shared.listed[group], depth,
                           last ? best_of_row(workspace, row, group) + slice : shared.earlier[group],
                           last ? GW_SLICES : 1);
            }
        }
        if (last)
            break;
        load_logits(source + tile + TILE, end - tile - TILE - offset, logits);
        __syncthreads();
        clear_for_tile(shared);
        __syncthreads();
    }
    /* The last warps seldom have any of the list to order. */
    const int group = WARPS - 1 - warp_index();
    if (group < (bans_first ? 2 : 1)) {
        softmax =
            join_softmax(lane_index() < WARPS ? shared.softmax[group][lane_index()] : gw_slice_softmax{-FLT_MAX, 0.0F});
        if (lane_index() == 0)
            softmax_of_row(workspace, row, group)[slice] = softmax;
    }
}

} // namespace

gw_status gw_launch_search_slices(const gw_stream *stream, const search_arguments &arguments, gw_error *err)
{
    const gw_search_shape shape = arguments.problem.state.shape;
    return launch(stream, shape.sampling ? search_slices<true> : search_slices<false>,
                  {dim3(shape.inputs * shape.beams * GW_SLICES), THREADS, 0, 0}, arguments, err);
}
