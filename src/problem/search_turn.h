/* An input's turn: from its best continuations to its next beams, its finished hypotheses and its end. These are the
 * rules of transformers' generate(), for both kinds of processor.
 *
 * Begin it; offer continuations best first (beam search) or extend each live row (greedy search and sampling); end it;
 * then store each row and the input. */
#pragma once

#include "problem/search_scores.h"

typedef struct gw_continuation {
    float score; /* -inf: none */
    int32_t beam, token;
} gw_continuation;

typedef struct gw_search_turn {
    gw_search_step step;
    float divisor;          /* for hypotheses that end now */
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

/* `next` must hold gw_no_continuation() for every beam. */
GW_INLINE gw_search_turn gw_turn_begin(const gw_search_step *step, float divisor, gw_search_ending *pool,
                                       gw_continuation *next)
{
    const gw_search_turn turn = {*step, divisor, pool, next, 0, 0, false};
    return turn;
}

GW_INLINE gw_search_ending gw_turn_ending(const gw_search_turn *turn, gw_continuation last)
{
    const gw_search_ending ending = {last.score / turn->divisor, turn->step.length + 1, last.beam, last.token};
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

/* Returns whether another is wanted. One that ends counts only if fewer than `beams` are better. */
GW_INLINE bool gw_turn_offer(gw_search_turn *turn, gw_continuation offer)
{
    const int32_t beams = turn->step.state->shape.beams;
    const bool last = gw_search_is_last(&turn->step);
    if (!(offer.score > -INFINITY))
        return false;
    if (!last && !gw_search_is_eos(turn->step.options, offer.token))
        turn->next[turn->alive++] = offer;
    else if (turn->offered < beams)
        gw_turn_add_to_pool(turn, gw_turn_ending(turn, offer));
    turn->offered++;
    return (last ? turn->offered : turn->alive) < beams;
}

/* A row that goes its own way takes `token`, or -1 if all are banned. Its sum is of the model's log-probabilities; as
 * with beams, a forced token costs nothing. */
GW_INLINE void gw_turn_extend(gw_search_turn *turn, int32_t beam, int32_t token, float sum, float log_probability)
{
    gw_search_step *step = &turn->step;
    const bool forced = gw_search_forced(step).count > 0;
    const gw_continuation taken = {forced ? sum : sum + log_probability, gw_search_generated(step) == 1 ? 0 : beam,
                                   token};
    if (token < 0) {
        step->own.fault = GW_SEARCH_ALL_BANNED;
    } else if (gw_search_is_last(step) || gw_search_is_eos(step->options, token)) {
        turn->pool[beam] = gw_turn_ending(turn, taken);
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
    if (step->own.finished < beams)
        return true;
    if (mode == GW_STOP_WHEN_FULL)
        return false;
    /* A sum only falls, so the best that a beam can score is its sum now over the largest divisor to come. */
    const float divisor = mode == GW_STOP_NEVER ? fmaxf(step->own.longest_divisor, turn->divisor) : turn->divisor;
    return turn->next[0].score / divisor > turn->pool[beams - 1].score;
}

/* A `fault` other than GW_SEARCH_SOUND ends the input. */
GW_INLINE void gw_turn_end(gw_search_turn *turn, int32_t fault)
{
    gw_search_input *own = &turn->step.own;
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

/* All but the row's slots, which are its parent's and then its own beam. */
GW_INLINE void gw_turn_store_row(const gw_search_step *step, bool done, int32_t beam, gw_continuation next)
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
    state->trail_tokens[at] = next.token;
    state->trail_parents[at] = (uint8_t)next.beam;
}

/* All but the count of open inputs. */
GW_INLINE void gw_turn_store_input(const gw_search_turn *turn)
{
    const gw_search_step *step = &turn->step;
    const gw_search_state *state = step->state;
    state->inputs[step->input].finished = step->own.finished;
    state->inputs[step->input].fault = step->own.fault;
    state->lengths[step->input] = step->length + !turn->done;
    state->done[step->input] = turn->done;
    if (step->options->watched && state->shape.beams == 1 && step->own.fault == GW_SEARCH_SOUND)
        state->streamed[(int64_t)step->input * state->shape.length + gw_search_generated(step) - 1] =
            turn->done ? turn->pool[0].token : turn->next[0].token;
}
