/* An input's turn: from its best continuations to its next beams, its finished hypotheses and its end. These are the
 * rules of transformers' generate() and of OpenAI's Whisper, for both kinds of processor.
 *
 * Begin it; offer continuations best first (beam search) or extend each live row (greedy search and sampling); end it;
 * then store each row and the input. */
#pragma once

#include "problem/search_scores.h"
#include "problem/search_timestamps.h"

typedef struct gw_continuation {
    float score; /* -inf: none */
    int32_t beam, token;
} gw_continuation;

/* For hypotheses that end at this step. */
typedef struct gw_turn_divisors {
    float at_eos, at_limit;
} gw_turn_divisors;

typedef struct gw_search_turn {
    gw_search_step step;
    gw_turn_divisors divisors;
    gw_search_ending *pool; /* the input's, or a copy */
    gw_continuation *next;  /* [beams]; a score is the row's next sum */
    int32_t offered, alive;
    bool done;
} gw_search_turn;

GW_INLINE gw_continuation gw_no_continuation(void)
{
    const gw_continuation none = {-INFINITY, 0, 0};
    return none;
}

/* Tokens generated, with this step's. */
GW_INLINE int32_t gw_search_generated(const gw_search_step *step)
{
    return step->length + 1 - step->own.prompt_length;
}

GW_INLINE bool gw_search_is_eos(const gw_search_options *options, int32_t token)
{
    for (int32_t i = 0; i < options->eos_count; i++)
        if (options->eos[i] == token)
            return true;
    return false;
}

GW_INLINE bool gw_search_is_last(const gw_search_step *step)
{
    return step->length + 1 >= step->own.max_length;
}

/* The length by which a hypothesis of this many tokens, the last an EOS, is ranked. */
GW_INLINE int32_t gw_search_length_at_eos(const gw_search_options *options, int32_t generated)
{
    return generated - (options->rules == GW_RULES_OPENAI);
}

/* `next` must hold gw_no_continuation() for every beam. */
GW_INLINE gw_search_turn gw_turn_begin(const gw_search_step *step, gw_turn_divisors divisors, gw_search_ending *pool,
                                       gw_continuation *next)
{
    const gw_search_turn turn = {*step, divisors, pool, next, 0, 0, false};
    return turn;
}

GW_INLINE gw_search_ending gw_turn_ending(const gw_search_turn *turn, gw_continuation last, bool eos)
{
    const float divisor = eos ? turn->divisors.at_eos : turn->divisors.at_limit;
    const gw_search_ending ending = {last.score / divisor, turn->step.length + 1, last.beam, last.token};
    return ending;
}

GW_INLINE void gw_turn_add_to_pool(gw_search_turn *turn, gw_search_ending ending)
{
    const int32_t beams = turn->step.state->shape.beams;
    int32_t place = turn->step.own.finished;
    for (; place > 0 && ending.score > turn->pool[place - 1].score; place--)
        if (place < beams)
            turn->pool[place] = turn->pool[place - 1];
    if (place < beams)
        turn->pool[place] = ending;
    turn->step.own.finished += turn->step.own.finished < beams;
}

/* OpenAI keeps every ending until it has enough, and returns the best, so the pool need only hold the best too. */
GW_INLINE void gw_turn_count_ending(gw_search_turn *turn, gw_continuation last, bool eos)
{
    gw_turn_add_to_pool(turn, gw_turn_ending(turn, last, eos));
    turn->step.own.endings++;
}

/* An EOS counts if it is better than the last beam that goes on. */
GW_INLINE bool gw_turn_offer_patiently(gw_search_turn *turn, gw_continuation offer)
{
    if (offer.token != turn->step.options->eos[0])
        turn->next[turn->alive++] = offer;
    else if (turn->step.own.endings < turn->step.options->wanted_endings)
        gw_turn_count_ending(turn, offer, true);
    return turn->alive < turn->step.state->shape.beams;
}

/* At the end, the best live beams make the hypotheses up to the number of beams. */
GW_INLINE void gw_turn_end_patiently(gw_search_turn *turn)
{
    const gw_search_step *step = &turn->step;
    if (!gw_search_is_last(step) && step->own.endings < step->options->wanted_endings)
        return;
    for (int32_t beam = 0; beam < turn->alive && step->own.endings < step->state->shape.beams; beam++)
        gw_turn_count_ending(turn, turn->next[beam], false);
    turn->alive = 0;
}

/* Returns whether another is wanted. For transformers, one that ends counts only if fewer than `beams` are better. */
GW_INLINE bool gw_turn_offer(gw_search_turn *turn, gw_continuation offer)
{
    const int32_t beams = turn->step.state->shape.beams;
    const bool last = gw_search_is_last(&turn->step);
    if (!(offer.score > -INFINITY))
        return false;
    if (turn->step.options->rules == GW_RULES_OPENAI)
        return gw_turn_offer_patiently(turn, offer);
    if (!last && !gw_search_is_eos(turn->step.options, offer.token))
        turn->next[turn->alive++] = offer;
    else if (turn->offered < beams)
        gw_turn_add_to_pool(turn, gw_turn_ending(turn, offer, !last));
    turn->offered++;
    return (last ? turn->offered : turn->alive) < beams;
}

/* A row that goes its own way takes `token`, or -1 if all are banned. Its sum is of the model's log-probabilities; as
 * with beams, a forced token costs nothing. */
GW_INLINE void gw_turn_extend(gw_search_turn *turn, int32_t beam, int32_t token, float sum, float log_probability)
{
    gw_search_step *step = &turn->step;
    const bool forced = gw_search_forced(step).count > 0, eos = gw_search_is_eos(step->options, token);
    const gw_continuation taken = {forced ? sum : sum + log_probability, gw_search_generated(step) == 1 ? 0 : beam,
                                   token};
    if (token < 0) {
        step->own.fault = GW_SEARCH_ALL_BANNED;
    } else if (gw_search_is_last(step) || eos) {
        turn->pool[beam] = gw_turn_ending(turn, taken, eos);
        step->own.finished++;
    } else {
        turn->next[beam] = taken;
        turn->alive++;
    }
}

GW_INLINE bool gw_turn_may_improve(const gw_search_turn *turn)
{
    const gw_search_step *step = &turn->step;
    const int32_t beams = step->state->shape.beams, mode = step->options->early_stopping;
    if (step->own.finished < beams || step->options->rules == GW_RULES_OPENAI)
        return true;
    if (mode == GW_STOP_WHEN_FULL)
        return false;
    /* A sum only falls, so the best that a beam can score is its sum now over the largest divisor to come. */
    const float now = turn->divisors.at_limit;
    const float divisor = mode == GW_STOP_NEVER ? fmaxf(step->own.longest_divisor, now) : now;
    return turn->next[0].score / divisor > turn->pool[beams - 1].score;
}

/* A `fault` other than GW_SEARCH_SOUND ends the input. */
GW_INLINE void gw_turn_end(gw_search_turn *turn, int32_t fault)
{
    gw_search_input *own = &turn->step.own;
    if (turn->step.options->rules == GW_RULES_OPENAI && gw_search_has_beams(turn->step.state->shape))
        gw_turn_end_patiently(turn);
    if (fault != GW_SEARCH_SOUND)
        own->fault = fault;
    else if (turn->alive == 0 && own->finished == 0)
        own->fault = GW_SEARCH_ALL_BANNED;
    turn->done = own->fault != GW_SEARCH_SOUND || turn->alive == 0 || !gw_turn_may_improve(turn);
}

/* For each row of an input that is done, at every step. */
GW_INLINE void gw_search_rest_row(const gw_search_state *state, int64_t row)
{
    state->tokens[row] = 0;
    state->parents[row] = (int32_t)row;
}

/* All but the row's slots, which are its parent's and then its own beam. `clocks` is a copy of the input's. */
GW_INLINE void gw_turn_store_row(const gw_search_step *step, bool done, int32_t beam, gw_continuation next,
                                 const int32_t *clocks)
{
    const gw_search_state *state = step->state;
    const int64_t beams = state->shape.beams, row = step->input * beams + beam;
    const int64_t at = ((int64_t)step->input * state->shape.length + step->length) * beams + beam;
    if (done) {
        gw_search_rest_row(state, row);
        return;
    }
    state->tokens[row] = next.token;
    state->parents[row] = (int32_t)(step->input * beams + next.beam);
    state->positions[row] = step->length;
    state->sums[row] = next.score;
    if (step->options->rules == GW_RULES_OPENAI)
        state->clocks[row] = gw_clock_after(step->options, clocks[next.beam], next.token);
    state->trail_tokens[at] = next.token;
    state->trail_parents[at] = (uint8_t)next.beam;
}

/* All but the count of open inputs. */
GW_INLINE void gw_turn_store_input(const gw_search_turn *turn)
{
    const gw_search_step *step = &turn->step;
    const gw_search_state *state = step->state;
    state->inputs[step->input].finished = step->own.finished;
    state->inputs[step->input].endings = step->own.endings;
    state->inputs[step->input].fault = step->own.fault;
    state->lengths[step->input] = step->length + !turn->done;
    state->done[step->input] = turn->done;
    if (step->options->watched && state->shape.beams == 1 && step->own.fault == GW_SEARCH_SOUND)
        state->streamed[(int64_t)step->input * state->shape.length + gw_search_generated(step) - 1] =
            turn->done ? turn->pool[0].token : turn->next[0].token;
}
