/* Threads find each row's best tokens, or draw one; then the inputs take their turns. */
#include "cpu/search.h"

#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "problem/search_turn.h"

#include <float.h>

typedef struct row_choice {
    float log_total;
    int32_t taken;
    gw_continuation best[GW_MAX_DEPTH + 1]; /* best first, up to one that is none */
} row_choice;

typedef struct step_job {
    const gw_search_problem *problem;
    gw_summarise_fn *summarise;
    row_choice *choices;
    float *scratch;
} step_job;

static int64_t block_count(gw_search_shape shape)
{
    return gw_ceil_div(shape.vocabulary, GW_LOGIT_BLOCK);
}

/* A block's maximum and its two words in each set; and every score, or every logit after the bans. */
static int64_t scratch_floats(gw_search_shape shape)
{
    return 5 * block_count(shape) + shape.vocabulary;
}

size_t gw_search_cpu_workspace(const gw_device *device, const gw_problem *problem)
{
    const gw_search_shape shape = problem->search.state.shape;
    return gw_scratch_bytes(device, scratch_floats(shape)) + (size_t)shape.inputs * shape.beams * sizeof(row_choice);
}

static gw_search_step step_of(const gw_search_state *state, int32_t input)
{
    return (gw_search_step){state, state->options, state->inputs[input], input, state->lengths[input]};
}

static bool holds(const uint32_t *set, int64_t token)
{
    return set[token / 32] >> (token % 32) & 1;
}

static float token_score(gw_scoring scoring, const gw_token_sets *sets, const float *logits, int64_t token)
{
    return holds(sets->banned, token) ? -INFINITY : gw_score(scoring, logits[token], holds(sets->marked, token));
}

/* Of equal scores, the lower token comes first. */
static void find_best(gw_scoring scoring, const gw_token_sets *sets, const float *logits, const float *maxima,
                      int32_t beam, int32_t depth, gw_continuation *best)
{
    for (int64_t first = 0; first < sets->count; first += GW_LOGIT_BLOCK) {
        const bool has_marks = sets->marked[first / 32] || sets->marked[first / 32 + 1];
        if (!has_marks && !(gw_score(scoring, maxima[first / GW_LOGIT_BLOCK], false) > best[depth - 1].score))
            continue;
        for (int64_t token = first; token < gw_min(first + GW_LOGIT_BLOCK, sets->count); token++) {
            const float score = token_score(scoring, sets, logits, token);
            if (!(score > best[depth - 1].score))
                continue;
            int32_t place = depth - 1;
            for (; place > 0 && score > best[place - 1].score; place--)
                best[place] = best[place - 1];
            best[place] = (gw_continuation){score, beam, (int32_t)token};
        }
    }
}

/* Finds the cutoff a byte at a time, from the top. It is the floor if the weights never reach the goal. */
static float find_cutoff(const float *scores, int32_t count, gw_weighing weighing, float temperature)
{
    uint32_t found = 0, known = 0, goal = weighing.goal;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint32_t weights[256] = {0}, digit = 255;
        for (int32_t i = 0; i < count; i++)
            if (scores[i] >= weighing.floor && (gw_ordered(scores[i]) & known) == found)
                weights[gw_ordered(scores[i]) >> shift & 255] += gw_weight(&weighing, scores[i], temperature);
        for (; weights[digit] < goal; digit--) {
            if (digit == 0)
                return weighing.floor;
            goal -= weights[digit];
        }
        found |= digit << shift;
        known |= 255U << shift;
    }
    return gw_unordered(found);
}

static gw_continuation draw(const gw_search_step *step, int32_t beam, const float *scores, int32_t count)
{
    const gw_search_options *options = step->options;
    const float temperature = options->temperature;
    float highest = -INFINITY, floor = -FLT_MAX;
    for (int32_t i = 0; i < count; i++)
        highest = scores[i] > highest ? scores[i] : highest;
    if (options->top_k > 0)
        floor = find_cutoff(scores, count, gw_weighing_for_top_k(options->top_k, floor), temperature);
    if (options->top_p < 1 && isfinite(highest)) {
        uint64_t total = 0;
        for (int32_t i = 0; i < count; i++)
            if (scores[i] >= floor)
                total += gw_sampling_mass(scores[i], highest, temperature);
        floor = find_cutoff(scores, count, gw_weighing_for_top_p(options->top_p, floor, highest, total), temperature);
    }
    const uint64_t key = gw_noise_key(step, beam);
    gw_continuation lead = gw_no_continuation();
    for (int32_t i = 0; i < count; i++) {
        if (!(scores[i] >= floor))
            continue;
        float noisy = gw_noisy_score(key, i, (scores[i] - highest) / temperature, lead.score);
        if (noisy > lead.score)
            lead = (gw_continuation){noisy, beam, i};
    }
    return lead;
}

static void ban_range(const gw_token_sets *sets, int32_t first, int32_t end)
{
    for (; first < end && first % 32 != 0; first++)
        gw_token_add(sets, sets->banned, first);
    for (; first + 32 <= end; first += 32)
        sets->banned[first / 32] = UINT32_MAX;
    for (; first < end; first++)
        gw_token_add(sets, sets->banned, first);
}

/* A banned logit becomes -FLT_MAX, because a summary of nothing but -inf cannot be told from one of NaN. */
static void copy_masked(const gw_token_sets *sets, const float *logits, float *masked)
{
    memcpy(masked, logits, (size_t)sets->count * sizeof *masked);
    for (int32_t first = 0; first < sets->count; first += 32)
        for (uint32_t bits = sets->banned[first / 32]; bits; bits &= bits - 1)
            masked[first + __builtin_ctz(bits)] = -FLT_MAX;
}

static float summarise_masked(const step_job *job, const float *masked, int32_t count, float *maxima)
{
    const float log_total = count > 0 ? job->summarise(masked, count, maxima) : -INFINITY;
    return log_total == -FLT_MAX ? -INFINITY : log_total;
}

/* Adds the timestamp rules' bans, and summarises what remains. A block with timestamps gets a maximum of +inf. */
static float summarise_after_bans(const step_job *job, int64_t row, const gw_token_sets *sets, const float *logits,
                                  float *maxima, float *masked)
{
    const gw_search_state *state = &job->problem->state;
    const gw_allowed_tokens allowed = gw_clock_allows(state->options, state->clocks[row], sets->count);
    const int32_t text = allowed.text.end;
    ban_range(sets, 0, allowed.text.first);
    ban_range(sets, text, allowed.timestamps.first);
    ban_range(sets, allowed.timestamps.end, sets->count);
    copy_masked(sets, logits, masked);

    const float timestamp_log_total = summarise_masked(job, masked + text, sets->count - text, maxima);
    const float text_log_total = summarise_masked(job, masked, text, maxima);
    float text_highest = -INFINITY;
    for (int64_t block = 0; block < gw_ceil_div(text, GW_LOGIT_BLOCK); block++)
        text_highest = maxima[block] > text_highest ? maxima[block] : text_highest;
    for (int64_t block = text / GW_LOGIT_BLOCK; block < block_count(state->shape); block++)
        maxima[block] = INFINITY;
    const gw_row_total total = gw_weigh_timestamps(text_highest, text_log_total, timestamp_log_total);
    if (total.only_timestamps)
        ban_range(sets, 0, text);
    return total.log_total;
}

static void choose_for_row(void *context, int64_t row, int thread)
{
    const step_job *job = context;
    const gw_search_state *state = &job->problem->state;
    const gw_search_shape shape = state->shape;
    const int32_t input = (int32_t)(row / shape.beams), beam = (int32_t)(row % shape.beams);
    row_choice *choice = &job->choices[row];
    choice->log_total = 0;
    choice->taken = 0;
    for (size_t i = 0; i < GW_COUNT(choice->best); i++)
        choice->best[i] = gw_no_continuation();
    if (state->done[input] || state->sums[row] == -INFINITY)
        return;

    const int64_t blocks = block_count(shape);
    const float *logits = gw_search_logits(job->problem, input, beam);
    float *maxima = job->scratch + thread * gw_scratch_stride(scratch_floats(shape)), *scores = maxima + 5 * blocks;
    const gw_search_step step = step_of(state, input);
    uint32_t *words = memset(maxima + blocks, 0, 4 * (size_t)blocks * sizeof *words);
    const gw_token_sets sets = {words, words + 2 * blocks, 0, shape.vocabulary};
    gw_search_sort_tokens(&step, beam, &sets, (gw_share){0, 1});
    choice->log_total = step.options->rules == GW_RULES_OPENAI
                            ? summarise_after_bans(job, row, &sets, logits, maxima, scores)
                            : job->summarise(logits, shape.vocabulary, maxima);
    if (!isfinite(choice->log_total))
        return;

    const gw_scoring scoring = gw_scoring_of_row(&step, choice->log_total, state->sums[row]);
    if (shape.sampling) {
        for (int32_t token = 0; token < shape.vocabulary; token++)
            scores[token] = token_score(scoring, &sets, logits, token);
        choice->best[0] = draw(&step, beam, scores, shape.vocabulary);
    } else {
        find_best(scoring, &sets, logits, maxima, beam, gw_search_depth(shape, step.options), choice->best);
    }
}

/* Of equal scores, the lower beam comes first. */
static gw_continuation take_best(row_choice *choices, int32_t beams)
{
    row_choice *leader = choices;
    for (row_choice *row = choices + 1; row < choices + beams; row++)
        if (row->best[row->taken].score > leader->best[leader->taken].score)
            leader = row;
    return leader->best[leader->taken++];
}

static void extend_rows(const gw_search_problem *problem, const row_choice *choices, gw_search_turn *turn)
{
    const int32_t beams = problem->state.shape.beams, input = turn->step.input;
    for (int32_t beam = 0; beam < beams; beam++) {
        const gw_continuation best = choices[beam].best[0];
        const float sum = problem->state.sums[(int64_t)input * beams + beam];
        if (sum > -INFINITY)
            gw_turn_extend(turn, beam, best.score > -INFINITY ? best.token : -1, sum,
                           gw_search_logits(problem, input, beam)[best.token] - choices[beam].log_total);
    }
}

static void inherit_slots(const gw_search_step *step, const gw_continuation *next)
{
    enum { PIECE = 16 };
    const gw_search_shape shape = step->state->shape;
    const int64_t stride = shape.length;
    uint8_t *slots = step->state->slots + (int64_t)step->input * shape.beams * stride;
    for (int32_t first = 0; first < step->length; first += PIECE) {
        uint8_t inherited[GW_MAX_BEAMS][PIECE] = {0};
        for (int32_t beam = 0; beam < shape.beams && gw_search_generated(step) > 1; beam++)
            memcpy(inherited[beam], slots + next[beam].beam * stride + first, PIECE);
        for (int32_t beam = 0; beam < shape.beams; beam++)
            memcpy(slots + beam * stride + first, inherited[beam], PIECE);
    }
    for (int32_t beam = 0; beam < shape.beams; beam++)
        slots[beam * stride + step->length] = (uint8_t)beam;
}

static void take_turn(const gw_search_problem *problem, int32_t input, row_choice *choices)
{
    const gw_search_state *state = &problem->state;
    const int32_t beams = state->shape.beams;
    const gw_search_step step = step_of(state, input);
    int32_t fault = step.options->watched && state->signals->cancel ? GW_SEARCH_CANCELLED : GW_SEARCH_SOUND;
    gw_continuation next[GW_MAX_BEAMS];
    for (int32_t beam = 0; beam < GW_MAX_BEAMS; beam++)
        next[beam] = gw_no_continuation();
    for (int32_t beam = 0; beam < beams; beam++)
        if (!isfinite(choices[beam].log_total))
            fault = GW_SEARCH_NOT_FINITE;

    int32_t clocks[GW_MAX_BEAMS];
    memcpy(clocks, state->clocks + (int64_t)input * beams, (size_t)beams * sizeof *clocks);
    const int32_t generated = gw_search_generated(&step);
    const gw_turn_divisors divisors = {state->divisors[gw_search_length_at_eos(step.options, generated)],
                                       state->divisors[generated]};
    gw_search_turn turn = gw_turn_begin(&step, divisors, state->pool + (int64_t)input * beams, next);
    if (gw_search_has_beams(state->shape)) {
        while (gw_turn_offer(&turn, take_best(choices, beams))) {
        }
    } else {
        extend_rows(problem, choices, &turn);
    }
    gw_turn_end(&turn, fault);

    for (int32_t beam = 0; beam < beams; beam++)
        gw_turn_store_row(&step, turn.done, beam, next[beam], clocks);
    if (!turn.done)
        inherit_slots(&step, next);
    gw_turn_store_input(&turn);
    state->counts->open_inputs -= turn.done;
}

void gw_search_on_cpu(const gw_stream *stream, const gw_call *call, gw_summarise_fn *summarise)
{
    const gw_search_state *state = &call->problem.search.state;
    const gw_search_shape shape = state->shape;
    char *after_scratch = (char *)call->workspace + gw_scratch_bytes(stream->device, scratch_floats(shape));
    step_job job = {&call->problem.search, summarise, (void *)after_scratch, call->workspace};
    gw_pool_run(stream->pool, (int64_t)shape.inputs * shape.beams, choose_for_row, &job);
    for (int32_t input = 0; input < shape.inputs; input++) {
        const int64_t first_row = (int64_t)input * shape.beams;
        if (!state->done[input])
            take_turn(job.problem, input, job.choices + first_row);
        else
            for (int32_t beam = 0; beam < shape.beams; beam++)
                gw_search_rest_row(state, first_row + beam);
    }
    state->counts->launched++;
    if (state->options->watched)
        state->signals->launched = state->counts->launched;
}

static float summarise_plainly(const float *logits, int64_t count, float *maxima)
{
    float highest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        float *maximum = &maxima[i / GW_LOGIT_BLOCK];
        *maximum = i % GW_LOGIT_BLOCK == 0 || logits[i] > *maximum ? logits[i] : *maximum;
        highest = logits[i] > highest ? logits[i] : highest;
    }
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += expf(logits[i] - highest);
    return highest + (float)log(total);
}

gw_status gw_search_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    gw_search_on_cpu(stream, call, summarise_plainly);
    return GW_OK;
}
