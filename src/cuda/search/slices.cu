/* The search's pass over the logits. A block takes one slice of a row, a tile at a time; up to 65,536 tokens a row,
 * there is one tile. A thread holds 8 neighbouring logits, and a byte of each of the tile's sets of tokens.
 *
 * Each warp picks its best tokens one by one. Then each pick finds its place in the block by counting the better. */
#include "cuda/search/search.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP, HELD = 8, TILE = THREADS * HELD;

struct slice_memory {
    input_facts facts;
    uint32_t sets[2][TILE / 32]; /* banned, marked */
    gw_slice_softmax softmax[WARPS];
    /* Of unmarked and of marked tokens: each warp's picks, then the best of the earlier tiles. */
    gw_ranked_token picks[2][(WARPS + 1) * GW_MAX_DEPTH];
    gw_ranked_token earlier[2][GW_MAX_DEPTH];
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

/* Fills the warp's part of `picks` from the tokens in `wanted`. A missing pick is its own index, so all differ. */
__device__ __forceinline__ void pick_in_warp(const float (&logits)[HELD], uint32_t wanted, int first_token, int depth,
                                             gw_ranked_token *picks)
{
    uint32_t orders[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        orders[i] = wanted >> i & 1 ? gw_ordered(logits[i]) : 0;
    const int first = warp_index() * depth;
    for (int index = first; index < first + depth; index++) {
        uint32_t mine = orders[0];
#pragma unroll
        for (int i = 1; i < HELD; i++)
            mine = max(mine, orders[i]);
        const uint32_t top = warp_highest(mine);
        int place = HELD - 1;
#pragma unroll
        for (int i = HELD - 2; i >= 0; i--)
            place = orders[i] == mine ? i : place;
        const bool won = first_lane_where(mine == top) == lane_index();
        if (won)
            picks[index] = top ? ranked(top, first_token + place) : index;
        place = won ? place : -1;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            orders[i] = i == place ? 0 : orders[i];
    }
}

/* Writes the best `depth` of the picks in order, `stride` apart. Four threads count for each pick. */
__device__ __forceinline__ void order_picks(const gw_ranked_token *picks, int count, int depth, gw_ranked_token *out,
                                            int stride)
{
    constexpr int TEAM = 4;
    const int member = threadIdx.x % TEAM;
    for (int first = warp_index() * (WARP / TEAM); first < count; first += THREADS / TEAM) {
        const int index = first + lane_index() / TEAM;
        const gw_ranked_token mine = picks[min(index, count - 1)];
        int better = 0;
#pragma unroll 5
        for (int other = member; other < count; other += TEAM)
            better += picks[other] > mine;
        better += __shfl_xor_sync(ALL_LANES, better, 1);
        better += __shfl_xor_sync(ALL_LANES, better, 2);
        if (member == 0 && index < count && better < depth)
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

__device__ __forceinline__ void clear_sets(slice_memory &shared)
{
    if (threadIdx.x < 2 * TILE / 32)
        shared.sets[threadIdx.x % 2][threadIdx.x / 2] = 0;
}

__device__ __forceinline__ uint32_t own_byte(const uint32_t *set)
{
    return reinterpret_cast<const uint8_t *>(set)[threadIdx.x];
}

/* After a tile that is not the last: its best become the next one's extra picks. */
__device__ __forceinline__ void carry_picks(slice_memory &shared, int depth)
{
    __syncthreads();
    clear_sets(shared);
    if (threadIdx.x < 2 * depth) {
        const int group = threadIdx.x % 2, index = WARPS * depth + threadIdx.x / 2;
        const gw_ranked_token best = shared.earlier[group][threadIdx.x / 2];
        shared.picks[group][index] = order_of(best) ? best : index;
    }
    __syncthreads();
}

template <bool SAMPLING>
__global__ __launch_bounds__(THREADS) void search_slices(const __grid_constant__ search_arguments arguments)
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
    clear_sets(shared);
    wait_for_previous_kernel();
    admit_next_kernel();

    float logits[HELD];
    const float sum = __ldcg(state.sums + row);
    load_logits(source + begin, end - begin - offset, logits);
    fetch_fact(shared.facts, fact);
    __syncthreads();
    if (shared.facts.done || sum == -INFINITY)
        return;

    const gw_search_step step = step_of(state, shared.facts, input);
    const gw_scoring scoring = gw_scoring_of_logits(&step);
    const int depth = gw_search_depth(state.shape, step.options), groups = has_marks(step) ? 2 : 1;
    gw_slice_softmax softmax = {-FLT_MAX, 0.0F};
    for (int tile = begin;; tile += TILE) {
        const gw_token_sets sets = {shared.sets[0], shared.sets[1], tile, max(min(end - tile, TILE), 0)};
        const int held = max(min(sets.count - offset, HELD), 0);
        const bool last = tile + TILE >= end;
        gw_search_sort_tokens(&step, beam, &sets, {static_cast<int>(threadIdx.x), THREADS});
        add_to_softmax(softmax, logits);
        const float total = warp_total(softmax.total);
        if (lane_index() == 0)
            shared.softmax[threadIdx.x / WARP] = {softmax.highest, total};
        __syncthreads();

        const uint32_t allowed = ~own_byte(sets.banned) & ((1U << held) - 1), marked = own_byte(sets.marked);
        if constexpr (SAMPLING) {
            if (held > 0)
                store_scores(workspace.scores + static_cast<int64_t>(row) * workspace.scores_stride + tile + offset,
                             scoring, logits, allowed, marked);
        } else {
            /* Forced tokens tie, whatever their logits. */
#pragma unroll
            for (int i = 0; i < HELD; i++)
                logits[i] = scoring.forced ? 0.0F : logits[i];
            for (int group = 0; group < groups; group++)
                pick_in_warp(logits, allowed & (group ? marked : ~marked), tile + offset, depth, shared.picks[group]);
            __syncthreads();
            for (int group = 0; group < groups; group++)
                order_picks(shared.picks[group], (WARPS + (tile > begin)) * depth, depth,
                            last ? best_of_row(workspace, row, group) + slice : shared.earlier[group],
                            last ? GW_SLICES : 1);
        }
        if (last)
            break;
        load_logits(source + tile + TILE, end - tile - TILE - offset, logits);
        carry_picks(shared, SAMPLING ? 0 : depth);
    }
    /* The last warp has the fewest picks to order. */
    if (warp_index() == WARPS - 1) {
        softmax = join_softmax(lane_index() < WARPS ? shared.softmax[lane_index()] : gw_slice_softmax{-FLT_MAX, 0.0F});
        if (lane_index() == 0)
            workspace.softmax[blockIdx.x] = softmax;
    }
}

} // namespace

gw_status gw_launch_search_slices(const gw_stream *stream, const search_arguments &arguments, gw_error *err)
{
    const gw_search_shape shape = arguments.problem.state.shape;
    return launch(stream, shape.sampling ? search_slices<true> : search_slices<false>,
                  {dim3(shape.inputs * shape.beams * GW_SLICES), THREADS, 0, 0}, arguments, err);
}
