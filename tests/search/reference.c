#include "reference.h"

#include "problem/search_scores.h"

#include <stdlib.h>

enum { LIKELY = 12 };

void model_logits(const sequence *history, int32_t vocabulary, float *logits)
{
    uint64_t key = 0;
    for (int32_t i = 0; i < history->length; i++)
        key = gw_mix(key, (uint64_t)history->ids[i]);
    for (int32_t token = 0; token < vocabulary; token++) {
        float uniform = (float)(gw_mix(key, (uint64_t)token) >> 40) * 0x1p-24f;
        logits[token] = token < LIKELY || token == vocabulary - 1 ? 9 * uniform - 3 : 20 * uniform * uniform - 20;
    }
    for (uint64_t i = 0; i < LIKELY; i++)
        logits[gw_mix(~key, i) % (uint64_t)vocabulary] = (float)(gw_mix(key + 1, i) >> 40) * 0x1p-24f * 6;
}

typedef struct candidate {
    double score;
    int32_t beam, token;
} candidate;

typedef struct run {
    const gw_search_settings *settings;
    int32_t vocabulary, prompt_length, max_length;
    float *logits;
    double *scores;
    candidate *candidates;
    expectation *out;
} run;

static bool lists(gw_id_list list, int32_t token)
{
    for (size_t i = 0; i < list.count; i++)
        if (list.ids[i] == token)
            return true;
    return false;
}

static void ban(const run *r, gw_id_list list)
{
    for (size_t i = 0; i < list.count; i++)
        if (list.ids[i] >= 0 && list.ids[i] < r->vocabulary)
            r->scores[list.ids[i]] = -INFINITY;
}

static bool force(const run *r, gw_id_list list)
{
    for (int32_t token = 0; list.count > 0 && token < r->vocabulary; token++)
        r->scores[token] = lists(list, token) ? 0 : -INFINITY;
    return list.count > 0;
}

static bool ends_with(const sequence *history, const int32_t *ids, int32_t count)
{
    return memcmp(history->ids + history->length - count, ids, (size_t)count * sizeof *ids) == 0;
}

/* In the order of transformers. Returns whether tokens were forced. */
static bool process(const run *r, const sequence *history)
{
    const gw_search_settings *s = r->settings;
    const int32_t length = history->length, n = s->no_repeat_ngram_size;
    for (int32_t i = 0; i < length; i++) {
        double *score = &r->scores[history->ids[i]];
        if (!lists((gw_id_list){history->ids, (size_t)i}, history->ids[i]))
            *score = *score < 0 ? *score * s->repetition_penalty : *score / s->repetition_penalty;
    }
    for (int32_t i = 0; n > 0 && i + n <= length; i++)
        if (ends_with(history, history->ids + i, n - 1))
            r->scores[history->ids[i + n - 1]] = -INFINITY;
    for (size_t first = 0, i = 0; i < s->bad_words.count; i++) {
        const int32_t *word = s->bad_words.ids + first, count = (int32_t)(i - first);
        if (s->bad_words.ids[i] >= 0)
            continue;
        if (!(count == 1 && lists(s->eos, word[0])) && count <= length && ends_with(history, word, count - 1))
            ban(r, (gw_id_list){word + count - 1, 1});
        first = i + 1;
    }
    if (length < r->prompt_length + s->min_new_tokens)
        ban(r, s->eos);
    bool forced = length == 1 && force(r, s->forced_bos);
    forced |= length == r->max_length - 1 && force(r, s->forced_eos);
    ban(r, s->suppressed);
    if (length == (r->prompt_length == 1 && s->forced_bos.count > 0 ? 2 : r->prompt_length))
        ban(r, s->suppressed_at_first);
    return forced;
}

static void ban_range(const run *r, int32_t first, int32_t end)
{
    for (int32_t token = first; token < end && token < r->vocabulary; token++)
        r->scores[token] = -INFINITY;
}

static double log_total_of(const run *r, int32_t first)
{
    double total = 0;
    for (int32_t token = 0; token < r->vocabulary; token++)
        total += token >= first ? exp(r->scores[token]) : 0;
    return log(total);
}

/* Leaves the logits as the scores, or with `normalise` the log-probabilities. */
static double run_model(const run *r, const sequence *history, bool normalise)
{
    double total = 0;
    model_logits(history, r->vocabulary, r->logits);
    for (int32_t token = 0; token < r->vocabulary; token++)
        total += expf(r->logits[token]);
    const double log_total = log(total);
    for (int32_t token = 0; token < r->vocabulary; token++)
        r->scores[token] = r->logits[token] - (normalise ? log_total : 0);
    return log_total;
}

/* Exact ties come from forced tokens, and go the same way everywhere. */
static void note_gap(const run *r, double a, double b)
{
    if (a != b)
        r->out->margin = fmin(r->out->margin, fabs(a - b) / fmax(1, fabs(a)));
}

static void apply_timestamp_rules(const run *r, const sequence *history)
{
    const int32_t zero = r->settings->first_timestamp, count = history->length - r->prompt_length;
    const int32_t *ids = history->ids + r->prompt_length;
    const bool ends_in_one = count >= 2 && ids[count - 1] >= zero && ids[count - 2] < zero;
    if (ends_in_one)
        ban_range(r, 0, r->settings->eos.ids[0]);
    else if (count >= 1 && ids[count - 1] >= zero)
        ban_range(r, zero, r->vocabulary);
    for (int32_t i = 0; i < count; i++)
        ban_range(r, zero, ids[i] + !ends_in_one);
    if (count == 0) {
        ban_range(r, 0, zero);
        ban_range(r, zero + r->settings->opening_timestamps, r->vocabulary);
    }
    double best_text = -INFINITY;
    for (int32_t token = 0; token < zero; token++)
        best_text = fmax(best_text, r->scores[token]);
    const double timestamps = log_total_of(r, zero);
    if (isfinite(timestamps) && isfinite(best_text))
        note_gap(r, timestamps, best_text);
    if (timestamps > best_text)
        ban_range(r, 0, zero);
}

/* Leaves the log-probabilities that remain under OpenAI's rules, and returns what they are less than the logits. */
static double run_model_as_openai(const run *r, const sequence *history)
{
    run_model(r, history, false);
    process(r, history);
    if (r->settings->first_timestamp < r->vocabulary)
        apply_timestamp_rules(r, history);
    const double log_total = log_total_of(r, 0);
    for (int32_t token = 0; token < r->vocabulary; token++)
        r->scores[token] -= log_total;
    return log_total;
}

/* `best` has room for one more than `most`. */
static void keep_best(candidate *best, int32_t *count, int32_t most, candidate offer)
{
    if (offer.score == -INFINITY)
        return;
    int32_t place = *count;
    for (; place > 0 && offer.score > best[place - 1].score; place--)
        best[place] = best[place - 1];
    best[place] = offer;
    *count += *count < most;
}

static int by_candidate_score(const void *a, const void *b)
{
    const candidate *x = a, *y = b;
    return (x->score < y->score) - (x->score > y->score);
}

static double divisor_of(const run *r, const sequence *hypothesis)
{
    const double penalty = r->settings->length_penalty;
    int32_t length = hypothesis->length - r->prompt_length;
    if (r->settings->rules == GW_RULES_TRANSFORMERS)
        return pow(length, penalty);
    length -= lists(r->settings->eos, hypothesis->ids[hypothesis->length - 1]);
    return isnan(penalty) ? fmax(length, 1e-30) : pow((5.0 + length) / 6, penalty);
}

static void finish(const run *r, sequence hypothesis)
{
    expectation *out = r->out;
    hypothesis.sum = hypothesis.score;
    hypothesis.score /= divisor_of(r, &hypothesis);
    bool placed = false;
    for (int32_t i = 0; i < out->count; i++) {
        const sequence other = out->hypotheses[i];
        note_gap(r, hypothesis.score, other.score);
        placed |= hypothesis.score > other.score;
        if (placed) {
            out->hypotheses[i] = hypothesis;
            hypothesis = other;
        }
    }
    if (out->count < r->settings->beams)
        out->hypotheses[out->count++] = hypothesis;
}

static bool has_ended(const run *r, const sequence *s)
{
    return s->length == r->max_length || lists(r->settings->eos, s->ids[s->length - 1]);
}

static bool can_improve(const run *r, const sequence *best)
{
    const gw_search_settings *s = r->settings;
    if (r->out->count < s->beams)
        return true;
    const int32_t length = s->early_stopping == GW_STOP_NEVER && s->length_penalty > 0 ? r->max_length : best->length;
    const double bound = best->score / pow(length - r->prompt_length, s->length_penalty);
    note_gap(r, bound, r->out->hypotheses[s->beams - 1].score);
    return s->early_stopping != GW_STOP_WHEN_FULL && bound > r->out->hypotheses[s->beams - 1].score;
}

static void search_with_beams(const run *r, const sequence *prompt)
{
    static sequence live[GW_MAX_BEAMS], next[GW_MAX_BEAMS];
    const int32_t beams = r->settings->beams, most = beams * (int32_t)gw_max(2, 1 + (int64_t)r->settings->eos.count);
    int32_t alive = 1;
    live[0] = *prompt;
    do {
        int32_t count = 0;
        for (int32_t beam = 0; beam < alive; beam++) {
            run_model(r, &live[beam], true);
            process(r, &live[beam]);
            for (int32_t token = 0; token < r->vocabulary; token++)
                keep_best(r->candidates, &count, most, (candidate){live[beam].score + r->scores[token], beam, token});
        }
        alive = 0;
        for (int32_t rank = 0; rank < count && alive < beams; rank++) {
            const candidate c = r->candidates[rank];
            sequence longer = live[c.beam];
            longer.ids[longer.length++] = c.token;
            longer.score = c.score;
            if (!has_ended(r, &longer))
                next[alive++] = longer;
            else if (rank < beams)
                finish(r, longer);
            if (rank + 1 < count && (rank == beams - 1 || alive == beams))
                note_gap(r, c.score, r->candidates[rank + 1].score);
        }
        memcpy(live, next, (size_t)alive * sizeof *live);
        r->out->steps++;
    } while (alive > 0 && can_improve(r, &live[0]));
}

static void search_with_patience(const run *r, const sequence *prompt)
{
    static sequence live[GW_MAX_BEAMS], next[GW_MAX_BEAMS];
    const int32_t beams = r->settings->beams, wanted = r->settings->wanted_endings;
    int32_t alive = 1, ended = 0;
    live[0] = *prompt;
    while (alive > 0 && ended < wanted && live[0].length < r->max_length) {
        int32_t count = 0;
        for (int32_t beam = 0; beam < alive; beam++) {
            run_model_as_openai(r, &live[beam]);
            for (int32_t token = 0; token < r->vocabulary; token++)
                keep_best(r->candidates, &count, 2 * beams + 1,
                          (candidate){live[beam].score + r->scores[token], beam, token});
        }
        alive = 0;
        for (int32_t rank = 0; rank < count && alive < beams; rank++) {
            const candidate c = r->candidates[rank];
            sequence longer = live[c.beam];
            longer.ids[longer.length++] = c.token;
            longer.score = c.score;
            if (!lists(r->settings->eos, c.token))
                next[alive++] = longer;
            else if (ended++ < wanted)
                finish(r, longer);
            if (rank + 1 < count && (alive == beams || ended >= wanted))
                note_gap(r, c.score, r->candidates[rank + 1].score);
        }
        memcpy(live, next, (size_t)alive * sizeof *live);
        r->out->steps++;
    }
    for (int32_t beam = 0; beam < alive && r->out->count < beams; beam++)
        finish(r, live[beam]);
}

/* Leaves the tokens that top-k and top-p keep, best first, and returns their number. */
static int32_t filter(const run *r)
{
    const gw_search_settings *s = r->settings;
    candidate *sorted = r->candidates;
    int32_t count = 0, kept = 1;
    for (int32_t token = 0; token < r->vocabulary; token++)
        if (r->scores[token] > -INFINITY)
            sorted[count++] = (candidate){r->scores[token] / s->temperature, 0, token};
    qsort(sorted, (size_t)count, sizeof *sorted, by_candidate_score);
    while (s->top_k > 0 && count > s->top_k && sorted[count - 1].score < sorted[s->top_k - 1].score)
        count--;
    double total = 0, mass = 1;
    for (int32_t i = 0; i < count; i++)
        total += exp(sorted[i].score - sorted[0].score);
    for (; kept < count && (s->top_p == 1 || mass < s->top_p * total || sorted[kept].score == sorted[0].score); kept++)
        mass += exp(sorted[kept].score - sorted[0].score);
    return kept;
}

static void search_alone(const run *r, sequence history, uint64_t noise_key, int32_t beam)
{
    do {
        const bool openai = r->settings->rules == GW_RULES_OPENAI;
        const double log_total = openai ? run_model_as_openai(r, &history) : run_model(r, &history, false);
        const bool forced = !openai && process(r, &history), sampling = r->settings->sampling;
        const uint64_t key = gw_mix(noise_key, (uint64_t)history.length * GW_MAX_BEAMS + (uint64_t)beam);
        candidate best[3] = {0};
        int32_t count = 0;
        for (int32_t i = 0, kept = sampling ? filter(r) : r->vocabulary; i < kept; i++) {
            candidate c = sampling ? r->candidates[i] : (candidate){r->scores[i], 0, i};
            c.score += sampling ? gw_noisy_score(key, c.token, 0, -INFINITY) : 0;
            keep_best(best, &count, 2, c);
        }
        if (count == 2)
            note_gap(r, best[0].score, best[1].score);
        history.ids[history.length++] = best[0].token;
        history.score += forced ? 0 : r->logits[best[0].token] - log_total;
    } while (!has_ended(r, &history));
    r->out->steps = (int32_t)gw_max(r->out->steps, history.length - r->prompt_length);
    finish(r, history);
}

void reference_search(const gw_search_settings *settings, const sequence *prompt, int32_t vocabulary,
                      uint64_t noise_key, expectation *out)
{
    const run r = {settings,
                   vocabulary,
                   prompt->length,
                   prompt->length + settings->max_new_tokens,
                   calloc((size_t)vocabulary, sizeof(float)),
                   calloc((size_t)vocabulary, sizeof(double)),
                   calloc((size_t)vocabulary + (size_t)GW_MAX_BEAMS * (1 + GW_MAX_EOS), sizeof(candidate)),
                   out};
    if (settings->beams < 1 || settings->beams > GW_MAX_BEAMS || !r.logits || !r.scores || !r.candidates)
        abort();
    out->count = out->steps = 0;
    out->margin = INFINITY;
    if (settings->beams > 1 && !settings->sampling && settings->rules == GW_RULES_OPENAI)
        search_with_patience(&r, prompt);
    else if (settings->beams > 1 && !settings->sampling)
        search_with_beams(&r, prompt);
    else
        for (int32_t beam = 0; beam < settings->beams; beam++)
            search_alone(&r, *prompt, noise_key, beam);
    free(r.logits);
    free(r.scores);
    free(r.candidates);
}
