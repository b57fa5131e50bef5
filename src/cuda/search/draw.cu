/* Sampling: a block finds a row's top-k and top-p cutoffs, and draws from what they keep.
 *
 * A cutoff takes four passes over its candidates. So a cheap lower bound comes first, and the scores above it, which
 * are usually few, move to shared memory. Their order there varies, and nothing depends on it. */
#include "cuda/search/search.cuh"

namespace
{

constexpr int WARPS = 32, THREADS = WARPS * WARP, BATCH = 8, SHORTLIST = 4096, DIGITS = 256;

struct draw_memory {
    input_facts facts;
    uint64_t of_warps[WARPS];
    uint32_t weights[DIGITS];
    int digit; /* -1: the weights fall short */
    uint32_t goal;
    float maxima[THREADS];
    int listed;
    float scores[SHORTLIST];
    int tokens[SHORTLIST];
};

struct candidates {
    const float *scores;
    const int *tokens; /* NULL: each is its index */
    int count;
};

/* Several loads at once, since a loop with atomics in it would wait for each. */
__device__ __forceinline__ void load_batch(candidates from, int first, float (&scores)[BATCH])
{
#pragma unroll
    for (int i = 0; i < BATCH; i++)
        scores[i] = first + i * THREADS < from.count ? from.scores[first + i * THREADS] : -INFINITY;
}

/* Gives each lane one warp's value. */
__device__ __forceinline__ uint64_t exchange(draw_memory &shared, uint64_t of_warp)
{
    __syncthreads();
    if (lane_index() == 0)
        shared.of_warps[threadIdx.x / WARP] = of_warp;
    __syncthreads();
    return shared.of_warps[lane_index()];
}

__device__ __forceinline__ gw_ranked_token warp_best(gw_ranked_token mine)
{
    const uint32_t top = warp_highest(order_of(mine));
    return static_cast<gw_ranked_token>(top) << 32 |
           warp_highest(order_of(mine) == top ? static_cast<uint32_t>(mine) : 0);
}

__device__ __forceinline__ float find_highest(draw_memory &shared, candidates row)
{
    float highest = -INFINITY;
    for (int first = threadIdx.x; first < row.count; first += BATCH * THREADS) {
        float scores[BATCH];
        load_batch(row, first, scores);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            highest = fmaxf(highest, scores[i]);
    }
    shared.maxima[threadIdx.x] = highest;
    return gw_unordered(warp_highest(static_cast<uint32_t>(exchange(shared, warp_highest(gw_ordered(highest))))));
}

/* One warp finds the digit, from the top, at which the weights reach the goal, and clears them. */
__device__ __forceinline__ void choose_digit(draw_memory &shared, uint32_t goal)
{
    constexpr int EACH = DIGITS / WARP;
    const int top = DIGITS - 1 - lane_index() * EACH;
    uint32_t weights[EACH], own = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        own += weights[i] = shared.weights[top - i];
        shared.weights[top - i] = 0;
    }
    uint32_t through = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const uint32_t before = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane_index() >= distance ? before : 0;
    }
    if (lane_index() == WARP - 1 && through < goal)
        shared.digit = -1;
    uint32_t above = through - own;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (above < goal && above + weights[i] >= goal) {
            shared.digit = top - i;
            shared.goal = goal - above;
        }
        above += weights[i];
    }
}

/* Adds a score's weight to its digit at `shift`, if its higher digits are those found. */
__device__ __forceinline__ void weigh(draw_memory &shared, const gw_weighing &weighing, float score, uint32_t found,
                                      int shift)
{
    const uint32_t digit = (gw_ordered(score) ^ found) >> shift;
    if (score >= weighing.floor && digit < DIGITS)
        atomicAdd(&shared.weights[digit], gw_weight(&weighing, score, shared.facts.options.temperature));
}

/* It is the floor if the weights never reach the goal. */
__device__ __forceinline__ float find_cutoff(draw_memory &shared, candidates from, gw_weighing weighing)
{
    uint32_t found = 0, goal = weighing.goal;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (from.count <= THREADS) {
            if (threadIdx.x < from.count)
                weigh(shared, weighing, from.scores[threadIdx.x], found, shift);
        } else {
            for (int first = threadIdx.x; first < from.count; first += BATCH * THREADS) {
                float scores[BATCH];
                load_batch(from, first, scores);
#pragma unroll
                for (int i = 0; i < BATCH; i++)
                    weigh(shared, weighing, scores[i], found, shift);
            }
        }
        __syncthreads();
        if (warp_index() == 0)
            choose_digit(shared, goal);
        __syncthreads();
        if (shared.digit < 0)
            return weighing.floor;
        found |= static_cast<uint32_t>(shared.digit) << shift;
        goal = shared.goal;
    }
    return gw_unordered(found);
}

/* The row's scores from `floor` up, or the row itself if they are too many. Once a kernel. */
__device__ __forceinline__ candidates shortlist(draw_memory &shared, candidates row, float floor)
{
    for (int first = threadIdx.x; first < row.count; first += BATCH * THREADS) {
        float scores[BATCH];
        load_batch(row, first, scores);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int place = scores[i] >= floor ? atomicAdd(&shared.listed, 1) : SHORTLIST;
            if (place < SHORTLIST) {
                shared.scores[place] = scores[i];
                shared.tokens[place] = first + i * THREADS;
            }
        }
    }
    __syncthreads();
    return shared.listed <= SHORTLIST ? candidates{shared.scores, shared.tokens, shared.listed} : row;
}

__device__ __forceinline__ uint64_t total_mass(draw_memory &shared, candidates from, float floor, float highest)
{
    const float temperature = shared.facts.options.temperature;
    uint64_t total = 0;
    for (int first = threadIdx.x; first < from.count; first += BATCH * THREADS) {
        float scores[BATCH];
        load_batch(from, first, scores);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (scores[i] >= floor)
                total += gw_sampling_mass(scores[i], highest, temperature);
    }
    return warp_total(exchange(shared, warp_total(total)));
}

/* The candidates' numbers count from `first_token`. */
__device__ __forceinline__ int draw(draw_memory &shared, candidates from, int first_token, float floor, float highest,
                                    uint64_t key)
{
    const float temperature = shared.facts.options.temperature;
    gw_ranked_token lead = ranked(gw_ordered(-INFINITY), -1);
    float next = threadIdx.x < from.count ? from.scores[threadIdx.x] : 0.0F;
    for (int i = threadIdx.x; i < from.count; i += THREADS) {
        const float score = next;
        next = i + THREADS < from.count ? from.scores[i + THREADS] : 0.0F;
        if (!(score >= floor))
            continue;
        const int token = first_token + (from.tokens ? from.tokens[i] : i);
        /* Noise is never below -3, so the highest score's token reaches at least that. */
        const float needed = fmaxf(gw_unordered(order_of(lead)), -3.0F);
        const float noisy = gw_noisy_score(key, token, (score - highest) / temperature, needed);
        if (noisy > -INFINITY)
            lead = max(lead, ranked(gw_ordered(noisy), token));
    }
    return token_of(warp_best(exchange(shared, warp_best(lead))));
}

__global__ __launch_bounds__(THREADS) void search_draw(const __grid_constant__ search_arguments arguments)
{
    __shared__ draw_memory shared;
    const gw_search_state &state = arguments.problem.state;
    const gw_search_workspace &workspace = arguments.workspace;
    const int row = blockIdx.x, input = row / state.shape.beams;
    admit_next_kernel();
    const float sum = __ldcg(state.sums + row);
    fetch_fact(shared.facts, source_of_fact(state, input, threadIdx.x));
    if (threadIdx.x < DIGITS)
        shared.weights[threadIdx.x] = 0;
    if (threadIdx.x == 0)
        shared.listed = 0;
    __syncthreads();
    wait_for_previous_kernel();
    if (shared.facts.done || sum == -INFINITY)
        return;

    const gw_search_step step = step_of(state, shared.facts, input);
    const gw_search_options &options = shared.facts.options;
    const bool only_timestamps =
        options.rules == GW_RULES_OPENAI &&
        weigh_timestamps(load_softmax(workspace, row, 0), load_softmax(workspace, row, 1)).only_timestamps;
    const int first_token = only_timestamps ? options.first_timestamp : 0;
    candidates kept = {workspace.scores + static_cast<int64_t>(row) * workspace.scores_stride + first_token, nullptr,
                       state.shape.vocabulary - first_token};
    const float highest = find_highest(shared, kept);
    float floor = -FLT_MAX;
    if (options.top_k > 0) {
        /* At least k scores reach the k-th highest of the threads' maxima. */
        if (options.top_k <= THREADS) {
            floor = find_cutoff(shared, {shared.maxima, nullptr, THREADS}, gw_weighing_for_top_k(options.top_k, floor));
            kept = shortlist(shared, kept, floor);
        }
        floor = find_cutoff(shared, kept, gw_weighing_for_top_k(options.top_k, floor));
    }
    if (options.top_p < 1.0F && isfinite(highest)) {
        const uint64_t total = total_mass(shared, kept, floor, highest);
        if (options.top_k == 0) {
            /* A whole vocabulary of tokens below this would hold half of what top-p discards. */
            const float share = 0.5F * (1.0F - options.top_p) / static_cast<float>(kept.count);
            floor = fmaxf(floor, highest + options.temperature * logf(share * static_cast<float>(total) * 0x1p-32F));
            kept = shortlist(shared, kept, floor);
        }
        floor = find_cutoff(shared, kept, gw_weighing_for_top_p(options.top_p, floor, highest, total));
    }
    const int token = draw(shared, kept, first_token, floor, highest, gw_noise_key(&step, row % state.shape.beams));
    if (threadIdx.x == 0)
        workspace.drawn[row] = token;
}

} // namespace

gw_status gw_launch_search_draw(const gw_stream *stream, const search_arguments &arguments, gw_error *err)
{
    const gw_search_shape shape = arguments.problem.state.shape;
    return launch(stream, search_draw, {dim3(shape.inputs * shape.beams), THREADS, 0, 0}, arguments, err);
}
