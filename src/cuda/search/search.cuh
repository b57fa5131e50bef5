/* A step of the search, as two kernels, or three with sampling.
 *
 * slices  A block reads a 32nd of a row: its part of the softmax's sum, and its best tokens or else all its scores.
 * draw    With sampling, a block applies a row's filters and draws its token.
 * turn    A block merges an input's slices, applies the rules, and updates the state.
 *
 * Under OpenAI's rules a slice sums only what is not banned, text and timestamps apart, and the timestamps are its
 * marked tokens. The later kernels weigh the two sums.
 *
 * The first admits the next kernel only after its own wait, and only the last writes the state. So the other two may
 * read the state before they wait, which hides those loads behind the first.
 *
 * Ties go to the lower beam and then the lower token, and sums are taken in a fixed order or in integers: every run
 * gives the same bits. */
#pragma once

#include "cuda/launch.cuh"
#include "problem/search_slices.h"
#include "problem/search_timestamps.h"

#include <float.h>

struct search_arguments {
    gw_search_problem problem;
    gw_search_workspace workspace;
};

gw_status gw_launch_search_slices(const gw_stream *stream, const search_arguments &arguments, gw_error *err);
gw_status gw_launch_search_draw(const gw_stream *stream, const search_arguments &arguments, gw_error *err);

/* A block's copy of what it needs to know of its input, fetched a word a thread so that it costs one round trip. */
struct input_facts {
    gw_search_input own;
    gw_search_options options;
    int32_t length, done;
};

constexpr int OWN_WORDS = sizeof(gw_search_input) / 4, OPTION_WORDS = sizeof(gw_search_options) / 4;
constexpr int FACT_WORDS = OWN_WORDS + OPTION_WORDS + 2;
static_assert(offsetof(input_facts, done) == 4 * (FACT_WORDS - 1), "the words must have no gaps");

__device__ __forceinline__ const int32_t *source_of_fact(const gw_search_state &state, int input, int word)
{
    if (word < OWN_WORDS)
        return reinterpret_cast<const int32_t *>(state.inputs + input) + word;
    if (word < OWN_WORDS + OPTION_WORDS)
        return reinterpret_cast<const int32_t *>(state.options) + (word - OWN_WORDS);
    return (word == FACT_WORDS - 2 ? state.lengths : state.done) + input;
}

/* The block must synchronise afterwards. */
__device__ __forceinline__ void fetch_fact(input_facts &facts, const int32_t *source)
{
    if (threadIdx.x < FACT_WORDS)
        reinterpret_cast<int32_t *>(&facts)[threadIdx.x] = __ldcg(source);
}

__device__ __forceinline__ gw_search_step step_of(const gw_search_state &state, const input_facts &facts, int input)
{
    return {&state, &facts.options, facts.own, input, facts.length};
}

__device__ __forceinline__ uint32_t warp_highest(uint32_t value)
{
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
#endif
}

__device__ __forceinline__ float warp_highest(float value)
{
    return gw_unordered(warp_highest(gw_ordered(value)));
}

template <typename T>
__device__ __forceinline__ T warp_total(T value)
{
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

__device__ __forceinline__ int first_lane_where(bool condition)
{
    return __ffs(static_cast<int>(__ballot_sync(ALL_LANES, condition))) - 1;
}

/* Of the lanes' parts. A part of nothing is {-FLT_MAX, 0}. */
__device__ __forceinline__ gw_slice_softmax join_softmax(gw_slice_softmax part)
{
    const float highest = warp_highest(part.highest);
    return {highest, warp_total(part.total * __expf(part.highest - highest))};
}

/* Where slice 0's part is. */
__device__ __forceinline__ gw_slice_softmax *softmax_of_row(const gw_search_workspace &workspace, int row, int group)
{
    return workspace.softmax + (2 * static_cast<int64_t>(row) + group) * GW_SLICES;
}

__device__ __forceinline__ gw_slice_softmax load_softmax(const gw_search_workspace &workspace, int row, int group)
{
    const float2 part = __ldcg(reinterpret_cast<const float2 *>(softmax_of_row(workspace, row, group)) + lane_index());
    return {part.x, part.y};
}

__device__ __forceinline__ float log_total_of(gw_slice_softmax whole)
{
    return whole.highest + logf(whole.total);
}

/* By a warp, of its lanes' parts. */
__device__ __forceinline__ gw_row_total weigh_timestamps(gw_slice_softmax text, gw_slice_softmax timestamps)
{
    text = join_softmax(text);
    return gw_weigh_timestamps(text.highest, log_total_of(text), log_total_of(join_softmax(timestamps)));
}

__device__ __forceinline__ gw_ranked_token ranked(uint32_t ordered, int token)
{
    return static_cast<gw_ranked_token>(ordered) << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ uint32_t order_of(gw_ranked_token entry)
{
    return static_cast<uint32_t>(entry >> 32);
}

__device__ __forceinline__ int token_of(gw_ranked_token entry)
{
    return static_cast<int>(~static_cast<uint32_t>(entry));
}

/* Where slice 0's best token is, of a row's unmarked (0) or marked (1) ones. */
__device__ __forceinline__ gw_ranked_token *best_of_row(const gw_search_workspace &workspace, int row, int group)
{
    return workspace.best + (2 * static_cast<int64_t>(row) + group) * workspace.depth * GW_SLICES;
}

/* Whether any token of the step is marked. */
__device__ __forceinline__ bool has_marks(const gw_search_step &step)
{
    return step.options->repetition_penalty != 1.0F || gw_search_forced(&step).count > 0 ||
           step.options->rules == GW_RULES_OPENAI;
}
