/* The end of a search step. A block serves an input: a warp merges each row's slices, a lane a slice; warp 0 merges the
 * rows, a lane a row, and its first lane applies the rules; then all store the rows and pass the slots on. */
#include "cuda/search/search.cuh"
#include "problem/search_turn.h"

namespace
{

constexpr int MIN_WARPS = 4, QUEUE = 6, PIECE = sizeof(uint4);

struct turn_memory {
    input_facts facts;
    float sums[GW_MAX_BEAMS], log_totals[GW_MAX_BEAMS];
    int32_t clocks[GW_MAX_BEAMS];
    gw_search_ending pool[GW_MAX_BEAMS];
    gw_continuation next[GW_MAX_BEAMS];
    gw_ranked_token best[2][GW_MAX_BEAMS]
                        [GW_MAX_DEPTH + 1]; /* each row's unmarked and marked, up to one that is none */
    bool done;
};

/* Each lane keeps the first of its slice's list in registers, so that taking one seldom waits for a load. */
__device__ __forceinline__ void merge_slices(const gw_ranked_token *lists, int depth, gw_ranked_token *out)
{
    gw_ranked_token queue[QUEUE];
#pragma unroll
    for (int i = 0; i < QUEUE; i++)
        queue[i] = i < depth ? __ldcg(lists + i * GW_SLICES) : 0;
    if (lane_index() == 0)
        out[depth] = 0;
    for (int place = 0, loaded = QUEUE; place < depth; place++) {
        const uint32_t top = warp_highest(order_of(queue[0]));
        if (first_lane_where(order_of(queue[0]) == top) == lane_index()) {
            out[place] = queue[0];
#pragma unroll
            for (int i = 0; i < QUEUE - 1; i++)
                queue[i] = queue[i + 1];
            queue[QUEUE - 1] = loaded < depth ? __ldcg(lists + loaded++ * GW_SLICES) : 0;
        }
    }
}

__device__ __forceinline__ void merge_row(turn_memory &shared, const gw_search_workspace &workspace,
                                          const gw_search_step &step, int beam)
{
    const gw_search_shape shape = step.state->shape;
    const int row = step.input * shape.beams + beam, depth = gw_search_depth(shape, step.options);
    const gw_slice_softmax part = load_softmax(workspace, row, 0);
    if (!shape.sampling) {
        merge_slices(best_of_row(workspace, row, 0) + lane_index(), depth, shared.best[0][beam]);
        if (has_marks(step))
            merge_slices(best_of_row(workspace, row, 1) + lane_index(), depth, shared.best[1][beam]);
    }
    gw_row_total total = {0.0F, false};
    if (step.options->rules == GW_RULES_OPENAI) {
        total = weigh_timestamps(part, load_softmax(workspace, row, 1));
        __syncwarp();
    } else {
        total.log_total = log_total_of(join_softmax(part));
    }
    if (lane_index() == 0)
        shared.log_totals[beam] = total.log_total;
    if (lane_index() == 0 && total.only_timestamps)
        shared.best[0][beam][0] = 0;
}

/* The best token that a row has left. */
struct row_head {
    float score, logit;
    int token;
    bool marked;
};

__device__ __forceinline__ row_head head_of(gw_scoring scoring, gw_ranked_token entry, bool marked)
{
    const float logit = gw_unordered(order_of(entry));
    return {order_of(entry) ? gw_score(scoring, logit, marked) : -INFINITY, logit, token_of(entry), marked};
}

__device__ __forceinline__ row_head better_head(gw_scoring scoring, gw_ranked_token unmarked, gw_ranked_token marked)
{
    const row_head a = head_of(scoring, unmarked, false);
    if (order_of(marked) == 0)
        return a;
    const row_head b = head_of(scoring, marked, true);
    return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
}

/* In these two, only lane 0's turn counts. */
__device__ __forceinline__ void offer_best(turn_memory &shared, gw_search_turn &turn, gw_scoring scoring)
{
    const gw_ranked_token *unmarked = shared.best[0][lane_index()], *marked = shared.best[1][lane_index()];
    for (bool wanted = true; wanted;) {
        const row_head head = better_head(scoring, *unmarked, *marked);
        const uint32_t top = warp_highest(gw_ordered(head.score));
        const int beam = first_lane_where(gw_ordered(head.score) == top);
        const gw_continuation offer = {gw_unordered(top), beam, __shfl_sync(ALL_LANES, head.token, beam)};
        marked += lane_index() == beam && head.marked;
        unmarked += lane_index() == beam && !head.marked;
        wanted = __any_sync(ALL_LANES, lane_index() == 0 && gw_turn_offer(&turn, offer));
    }
}

__device__ __forceinline__ void extend_rows(turn_memory &shared, const search_arguments &arguments,
                                            gw_search_turn &turn, gw_scoring scoring)
{
    const gw_search_shape shape = arguments.problem.state.shape;
    const int lane = lane_index(), input = turn.step.input;
    row_head head = better_head(scoring, shared.best[0][lane][0], shared.best[1][lane][0]);
    head.token = head.score > -INFINITY ? head.token : -1;
    if (shape.sampling && shared.sums[lane] > -INFINITY) {
        head.token = __ldcg(arguments.workspace.drawn + input * shape.beams + lane);
        head.logit = __ldcg(gw_search_logits(&arguments.problem, input, lane) + max(head.token, 0));
    }
    for (int beam = 0; beam < shape.beams; beam++) {
        const int token = __shfl_sync(ALL_LANES, head.token, beam);
        const float logit = __shfl_sync(ALL_LANES, head.logit, beam);
        if (lane == 0 && shared.sums[beam] > -INFINITY)
            gw_turn_extend(&turn, beam, token, shared.sums[beam], logit - shared.log_totals[beam]);
    }
}

__device__ __forceinline__ void end_loop(const gw_search_problem &problem)
{
    if (problem.has_loop)
        cudaGraphSetConditional(problem.loop, 0);
}

__device__ __forceinline__ void take_turn(turn_memory &shared, const search_arguments &arguments, gw_search_turn turn,
                                          bool cancelled)
{
    const gw_search_state &state = arguments.problem.state;
    const float log_total = shared.log_totals[lane_index()];
    const gw_scoring scoring = gw_scoring_of_row(&turn.step, log_total, shared.sums[lane_index()]);
    int fault = cancelled ? GW_SEARCH_CANCELLED : GW_SEARCH_SOUND;
    if (__any_sync(ALL_LANES, !isfinite(log_total)))
        fault = GW_SEARCH_NOT_FINITE;
    else if (gw_search_has_beams(state.shape))
        offer_best(shared, turn, scoring);
    else
        extend_rows(shared, arguments, turn, scoring);
    if (lane_index() != 0)
        return;
    gw_turn_end(&turn, fault);
    shared.done = turn.done;
    gw_turn_store_input(&turn);
    if (turn.done && atomicSub(&state.counts->open_inputs, 1) == 1)
        end_loop(arguments.problem);
}

/* The slots change in place: neighbouring lanes hold the same 16 positions of every beam, and trade them. */
struct slot_piece {
    uint8_t *row;
    int beam, first, stride;
};

__device__ __forceinline__ slot_piece own_piece(const gw_search_state &state, int input)
{
    const int bits = 32 - __clz(state.shape.beams - 1), beam = threadIdx.x & ((1 << bits) - 1);
    return {state.slots + (static_cast<int64_t>(input) * state.shape.beams + beam) * state.shape.length, beam,
            static_cast<int>(threadIdx.x >> bits) * PIECE, static_cast<int>(blockDim.x >> bits) * PIECE};
}

/* At the first step, all is prompt. */
__device__ __forceinline__ uint4 load_piece(const gw_search_step &step, slot_piece piece)
{
    if (piece.beam >= step.state->shape.beams || piece.first >= step.length || gw_search_generated(&step) == 1)
        return make_uint4(0, 0, 0, 0);
    return __ldcg(reinterpret_cast<const uint4 *>(piece.row + piece.first));
}

__device__ __forceinline__ void inherit_slots(const gw_search_step &step, slot_piece piece, uint4 slots, int parent)
{
    const int giver = lane_index() - piece.beam + parent;
    for (int covered = piece.stride;; covered += piece.stride) {
        slots = make_uint4(__shfl_sync(ALL_LANES, slots.x, giver), __shfl_sync(ALL_LANES, slots.y, giver),
                           __shfl_sync(ALL_LANES, slots.z, giver), __shfl_sync(ALL_LANES, slots.w, giver));
        if (piece.beam < step.state->shape.beams && piece.first <= step.length) {
            *reinterpret_cast<uint4 *>(piece.row + piece.first) = slots;
            if (step.length < piece.first + PIECE)
                piece.row[step.length] = static_cast<uint8_t>(piece.beam);
        }
        if (covered > step.length)
            return;
        piece.first += piece.stride;
        slots = load_piece(step, piece);
    }
}

/* Before the wait. Rows past the last are dead. */
__device__ __forceinline__ void prepare(turn_memory &shared, const gw_search_state &state, int input)
{
    /* By a warp that fetches no facts, so that the loads overlap. */
    static_assert(FACT_WORDS <= (MIN_WARPS - 1) * WARP);
    if (warp_index() == MIN_WARPS - 1) {
        const int beam = lane_index(), row = input * state.shape.beams + beam;
        shared.sums[beam] = beam < state.shape.beams ? __ldcg(state.sums + row) : -INFINITY;
        shared.clocks[beam] = beam < state.shape.beams ? __ldcg(state.clocks + row) : 0;
        shared.log_totals[beam] = 0.0F;
        shared.best[0][beam][0] = shared.best[1][beam][0] = 0;
        shared.next[beam] = gw_no_continuation();
        if (beam < state.shape.beams) {
            const int4 words = __ldcg(reinterpret_cast<const int4 *>(state.pool + row));
            shared.pool[beam] = {__int_as_float(words.x), words.y, words.z, words.w};
        }
    }
    fetch_fact(shared.facts, source_of_fact(state, input, threadIdx.x));
    __syncthreads();
}

__device__ __forceinline__ void count_step(const gw_search_state &state, int launched, bool watched)
{
    state.counts->launched = launched + 1;
    if (watched)
        state.signals->launched = launched + 1;
}

__global__ __launch_bounds__(GW_MAX_BEAMS *WARP) void search_turn(const __grid_constant__ search_arguments arguments)
{
    __shared__ turn_memory shared;
    const gw_search_state &state = arguments.problem.state;
    const int input = blockIdx.x, beams = state.shape.beams, row = input * beams + threadIdx.x, warp = warp_index();
    const bool counts_steps = input == 0 && threadIdx.x == blockDim.x - 1;
    admit_next_kernel();
    const int launched = counts_steps ? __ldcg(&state.counts->launched) : 0;
    prepare(shared, state, input);
    const bool watched = shared.facts.options.watched;

    if (shared.facts.done) {
        wait_for_previous_kernel();
        if (threadIdx.x < beams)
            gw_search_rest_row(&state, row);
        if (counts_steps)
            count_step(state, launched, watched);
        /* A loop must end even if it was entered with nothing to do. */
        if (counts_steps && __ldcg(&state.counts->open_inputs) <= 0)
            end_loop(arguments.problem);
        return;
    }

    const gw_search_step step = step_of(state, shared.facts, input);
    const int cancelled = watched && threadIdx.x == 0 ? state.signals->cancel : 0;
    const int generated = gw_search_generated(&step);
    const gw_turn_divisors divisors = {__ldcg(state.divisors + gw_search_length_at_eos(step.options, generated)),
                                       __ldcg(state.divisors + generated)};
    const slot_piece piece = own_piece(state, input);
    const uint4 slots = load_piece(step, piece);
    wait_for_previous_kernel();

    if (shared.sums[warp] > -INFINITY)
        merge_row(shared, arguments.workspace, step, warp);
    __syncthreads();
    if (warp == 0)
        take_turn(shared, arguments, gw_turn_begin(&step, divisors, shared.pool, shared.next), cancelled);
    if (counts_steps)
        count_step(state, launched, watched);
    __syncthreads();

    /* The last warp has the fewest slots to pass on. */
    const int beam = lane_index();
    if (warp == blockDim.x / WARP - 1 && beam < beams) {
        gw_turn_store_row(&step, shared.done, beam, shared.next[beam], shared.clocks);
        state.pool[input * beams + beam] = shared.pool[beam];
    }
    if (!shared.done)
        inherit_slots(step, piece, slots, shared.next[piece.beam].beam);
}

} // namespace

gw_status gw_search_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_search_shape shape = call->problem.search.state.shape;
    const search_arguments arguments = {call->problem.search, gw_search_workspace_at(call->workspace, shape)};
    GW_TRY(gw_launch_search_slices(stream, arguments, err));
    if (shape.sampling)
        GW_TRY(gw_launch_search_draw(stream, arguments, err));
    const int threads = WARP * static_cast<int>(gw_max(shape.beams, MIN_WARPS));
    return launch(stream, search_turn, {dim3(shape.inputs), threads, 0, 0}, arguments, err);
}
