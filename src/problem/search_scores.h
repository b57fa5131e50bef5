/* How a row's logits become scores: transformers' processors and sampling filters, for both kinds of processor.
 *
 * The processors reduce to two sets of tokens. A banned token is never chosen. A marked token is one that the row has
 * seen, and is penalised; or, at a step that forces tokens, one of those. Within the marked tokens, and within the
 * others, scores are in the order of the logits, so a kernel can select before it knows the softmax's sum. */
#pragma once

#include "problem/search.h"

#include <math.h>
#include <string.h>

/* What a step knows of an open input. */
typedef struct gw_search_step {
    const gw_search_state *state;
    const gw_search_options *options;
    gw_search_input own;
    int32_t input, length;
} gw_search_step;

/* Bit i of each set stands for token first + i. */
typedef struct gw_token_sets {
    uint32_t *banned, *marked;
    int32_t first, count;
} gw_token_sets;

/* Of `workers` callers that share a loop, this one is number `worker`. */
typedef struct gw_share {
    int32_t worker, workers;
} gw_share;

GW_INLINE bool gw_search_has_beams(gw_search_shape shape)
{
    return shape.beams > 1 && !shape.sampling;
}

/* How many of a row's best tokens can matter: the beams' worth, were every EOS among them. */
GW_INLINE int32_t gw_search_depth(gw_search_shape shape, const gw_search_options *options)
{
    return gw_search_has_beams(shape) ? shape.beams + options->eos_count : 1;
}

enum { GW_MAX_DEPTH = GW_MAX_BEAMS + GW_MAX_EOS };

GW_INLINE const float *gw_search_logits(const gw_search_problem *problem, int32_t input, int32_t beam)
{
    int64_t row = problem->row_per_input ? input : (int64_t)input * problem->state.shape.beams + beam;
    return problem->logits + row * problem->logits_stride;
}

GW_INLINE int32_t gw_search_history(const gw_search_step *step, int32_t beam, int32_t position)
{
    const gw_search_state *state = step->state;
    const int64_t beams = state->shape.beams, length = state->shape.length, at = step->input * length + position;
    if (position < step->own.prompt_length)
        return state->prompts[at];
    return state->trail_tokens[at * beams + state->slots[(step->input * beams + beam) * length + position]];
}

/* The tokens that this step must choose from; usually none. */
GW_INLINE gw_search_list gw_search_forced(const gw_search_step *step)
{
    if (step->length == step->own.max_length - 1 && step->options->forced_eos.count > 0)
        return step->options->forced_eos;
    gw_search_list list = step->options->forced_bos;
    list.count = step->length == 1 ? list.count : 0;
    return list;
}

GW_INLINE void gw_token_add(const gw_token_sets *sets, uint32_t *set, int32_t token)
{
    uint32_t bit = (uint32_t)(token - sets->first);
    if (bit >= (uint32_t)sets->count)
        return;
#ifdef __CUDA_ARCH__
    atomicOr(&set[bit / 32], 1U << (bit % 32));
#else
    set[bit / 32] |= 1U << (bit % 32);
#endif
}

GW_INLINE void gw_token_add_all(const gw_token_sets *sets, uint32_t *set, const int32_t *tokens, gw_search_list list,
                                gw_share share)
{
    for (int32_t i = share.worker; i < list.count; i += share.workers)
        gw_token_add(sets, set, tokens[list.first + i]);
}

GW_INLINE void gw_ban_repeated_ngrams(const gw_search_step *step, int32_t beam, const gw_token_sets *sets,
                                      gw_share share)
{
    const int32_t opening = step->options->no_repeat_ngram_size - 1, latest = step->length - opening;
    for (int32_t start = share.worker; start < latest; start += share.workers) {
        int32_t token = gw_search_history(step, beam, start + opening), same = 0;
        if ((uint32_t)(token - sets->first) >= (uint32_t)sets->count)
            continue;
        while (same < opening &&
               gw_search_history(step, beam, start + same) == gw_search_history(step, beam, latest + same))
            same++;
        if (same == opening)
            gw_token_add(sets, sets->banned, token);
    }
}

GW_INLINE void gw_ban_bad_words(const gw_search_step *step, int32_t beam, const gw_token_sets *sets, gw_share share)
{
    const int32_t *listed = step->state->listed;
    const gw_search_list words = step->options->bad_words;
    for (int32_t i = share.worker; i < words.count; i += share.workers) {
        const int32_t *word = listed + listed[words.first + i];
        const int32_t opening = listed[words.first + i + 1] - listed[words.first + i] - 1;
        /* transformers passes over a word while the history is shorter than the whole of it. */
        if (opening >= step->length)
            continue;
        int32_t same = 0;
        while (same < opening && word[same] == gw_search_history(step, beam, step->length - opening + same))
            same++;
        if (same == opening)
            gw_token_add(sets, sets->banned, word[opening]);
    }
}

/* Adds to two sets that start empty. Forcing overrides every processor but the suppress lists. */
GW_INLINE void gw_search_sort_tokens(const gw_search_step *step, int32_t beam, const gw_token_sets *sets,
                                     gw_share share)
{
    const gw_search_options *options = step->options;
    const int32_t *listed = step->state->listed;
    const bool after_forced_bos = step->own.prompt_length == 1 && options->forced_bos.count > 0;
    gw_token_add_all(sets, sets->banned, listed, options->suppressed, share);
    if (step->length == step->own.prompt_length + after_forced_bos)
        gw_token_add_all(sets, sets->banned, listed, options->suppressed_at_first, share);

    const gw_search_list forced = gw_search_forced(step), eos = {0, options->eos_count};
    if (forced.count > 0) {
        gw_token_add_all(sets, sets->marked, listed, forced, share);
        return;
    }
    if (options->repetition_penalty != 1.0f)
        for (int32_t position = share.worker; position < step->length; position += share.workers)
            gw_token_add(sets, sets->marked, gw_search_history(step, beam, position));
    if (options->no_repeat_ngram_size > 0)
        gw_ban_repeated_ngrams(step, beam, sets, share);
    gw_ban_bad_words(step, beam, sets, share);
    if (step->length < step->own.min_length)
        gw_token_add_all(sets, sets->banned, options->eos, eos, share);
}

/* A row's map from logits to scores. */
typedef struct gw_scoring {
    bool forced;
    float penalty;
    float shift, base;
} gw_scoring;

/* Greedy search and sampling process the logits themselves. */
GW_INLINE gw_scoring gw_scoring_of_logits(const gw_search_step *step)
{
    const gw_scoring scoring = {gw_search_forced(step).count > 0, step->options->repetition_penalty, 0.0f, 0.0f};
    return scoring;
}

/* Beam search processes log-probabilities, and adds the beam's sum. `log_total` is of the row's exponentials. */
GW_INLINE gw_scoring gw_scoring_of_row(const gw_search_step *step, float log_total, float sum)
{
    gw_scoring scoring = gw_scoring_of_logits(step);
    if (gw_search_has_beams(step->state->shape)) {
        scoring.shift = log_total;
        scoring.base = sum;
    }
    return scoring;
}

/* For a token that is not banned. */
GW_INLINE float gw_score(gw_scoring scoring, float logit, bool marked)
{
    if (scoring.forced)
        return marked ? scoring.base : -INFINITY;
    float score = logit - scoring.shift;
    if (marked)
        score = score < 0.0f ? score * scoring.penalty : score / scoring.penalty;
    return score + scoring.base;
}

/* Unsigned integers in the order of the numbers. No number gives 0. */
GW_INLINE uint32_t gw_ordered(float value)
{
    uint32_t bits;
    value += 0.0f; /* -0 becomes 0 */
    memcpy(&bits, &value, sizeof bits);
    return bits ^ (bits >> 31 ? 0xFFFFFFFFU : 0x80000000U);
}

GW_INLINE float gw_unordered(uint32_t bits)
{
    float value;
    bits ^= bits >> 31 ? 0x80000000U : 0xFFFFFFFFU;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Top-k and top-p each keep the scores from a cutoff up: the highest at which the tokens' weights reach a goal. Weights
 * are integers, so their sums do not depend on the order of adding. For top-k each is 1. */
typedef struct gw_weighing {
    bool by_probability;
    float floor, highest; /* scores below the floor weigh nothing */
    float scale;
    uint32_t goal;
} gw_weighing;

GW_INLINE float gw_sampling_exponential(float score, float highest, float temperature)
{
    return expf((score - highest) / temperature);
}

/* The parts of the `total` below. */
GW_INLINE uint64_t gw_sampling_mass(float score, float highest, float temperature)
{
    return (uint64_t)rintf(gw_sampling_exponential(score, highest, temperature) * 0x1p32f);
}

GW_INLINE gw_weighing gw_weighing_for_top_k(int32_t top_k, float floor)
{
    const gw_weighing weighing = {false, floor, 0.0f, 0.0f, (uint32_t)top_k};
    return weighing;
}

GW_INLINE gw_weighing gw_weighing_for_top_p(float top_p, float floor, float highest, uint64_t total)
{
    const uint32_t goal = (uint32_t)(top_p * 0x1p31f);
    const gw_weighing weighing = {true, floor, highest, 0x1p63f / (float)total, goal > 0 ? goal : 1};
    return weighing;
}

GW_INLINE uint32_t gw_weight(const gw_weighing *weighing, float score, float temperature)
{
    if (!weighing->by_probability)
        return 1;
    return (uint32_t)rintf(gw_sampling_exponential(score, weighing->highest, temperature) * weighing->scale);
}

/* The finaliser of SplitMix64. */
GW_INLINE uint64_t gw_mix(uint64_t key, uint64_t counter)
{
    uint64_t x = key + (counter + 1) * 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

GW_INLINE uint64_t gw_noise_key(const gw_search_step *step, int32_t beam)
{
    return gw_mix(step->own.noise_key, (uint64_t)step->length * GW_MAX_BEAMS + (uint64_t)beam);
}

/* The draw is the token whose log-probability, with Gumbel noise added, is highest. Each token has noise of its own, so
 * rounding in the logits changes a draw only at a near tie. Gives -inf for some tokens that cannot reach `lead`. */
GW_INLINE float gw_noisy_score(uint64_t key, int32_t token, float log_probability, float lead)
{
    const uint32_t bits = (uint32_t)(gw_mix(key, (uint64_t)token) >> 32);
    const float uniform = fminf(((float)bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    /* The noise is below -ln(uniform), which the exponent bounds. */
    const int32_t halvings = 127 - (int32_t)(gw_ordered(uniform) >> 23 & 0xFF);
    if (log_probability + 0.7f * (float)halvings < lead)
        return -INFINITY;
    return log_probability - logf(-log1pf(-uniform));
}
