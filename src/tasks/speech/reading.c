#include "tasks/speech/reading.h"

#include "problem/search_scores.h"

#include <float.h>
#include <zlib.h>

/* Below this, a short window's language is detected again; see detect_after_silence(). */
static const double sure = 0.9;

typedef struct batch {
    const gw_transcriber *transcriber;
    gw_reading *readings;
    gw_arena *memory;
    int32_t *places; /* the windows in hand */
    int32_t count;
    bool cancelled;
} batch;

static gw_language_guess likeliest(const float *logits, int32_t count)
{
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++)
        best = logits[i] > logits[best] ? i : best;
    double total = 0;
    for (int32_t i = 0; i < count; i++)
        total += exp((double)logits[i] - logits[best]);
    return (gw_language_guess){best, 1 / total};
}

static gw_status detect(const batch *b, const int32_t *places, int32_t count, gw_error *err)
{
    const gw_speech_vocabulary *vocabulary = &b->transcriber->vocabulary;
    const int32_t languages = vocabulary->language_count;
    gw_id_list *prompts = gw_arena_alloc(b->memory, (size_t)count, sizeof *prompts);
    float *logits = gw_arena_alloc(b->memory, (size_t)count * (size_t)languages, sizeof *logits);
    if (!prompts || !logits)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < count; i++)
        prompts[i] = (gw_id_list){&vocabulary->start, 1};
    GW_TRY(gw_windows_next_logits(b->transcriber->session, places, prompts, count, vocabulary->first_language,
                                  languages, logits, err));
    for (int64_t i = 0; i < count; i++)
        b->readings[places[i]].guess = likeliest(logits + i * languages, languages);
    return GW_OK;
}

/* OpenAI fills a short window with silence to detect its language, but with features of 0 to decode it. The window
 * that is already encoded nearly always tells the same, so only a close call pays for the other. */
static gw_status detect_after_silence(const batch *b, int32_t place, gw_error *err)
{
    gw_session *session = b->transcriber->session;
    gw_window whole = b->readings[place].window;
    whole.range.frames = b->transcriber->window_frames;
    GW_TRY(gw_windows_encode(session, place, &whole, 1, err));
    GW_TRY(detect(b, &place, 1, err));
    return gw_windows_encode(session, place, &b->readings[place].window, 1, err);
}

static gw_status detect_languages(const batch *b, gw_error *err)
{
    GW_TRY(detect(b, b->places, b->count, err));
    for (int32_t i = 0; i < b->count; i++) {
        const gw_reading *reading = &b->readings[b->places[i]];
        if (reading->guess.probability < sure && reading->window.range.frames < b->transcriber->window_frames)
            GW_TRY(detect_after_silence(b, b->places[i], err));
    }
    return GW_OK;
}

/* Adds the last `most` of the list. */
static void append(int32_t *ids, size_t *count, gw_id_list list, size_t most)
{
    for (size_t i = list.count > most ? list.count - most : 0; i < list.count; i++)
        ids[(*count)++] = list.ids[i];
}

/* *start is the position of the start-of-transcript token. */
static gw_status write_prompt(const batch *b, const gw_reading *reading, gw_id_list *out, int32_t *start, gw_error *err)
{
    const gw_transcriber *t = b->transcriber;
    const gw_id_list carried = t->options.carry_initial_prompt ? t->initial_prompt : (gw_id_list){0};
    const size_t limit = (size_t)t->context_limit;
    int32_t *ids = gw_arena_alloc(b->memory, 1 + limit + GW_MAX_OPENING + t->prefix.count, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    size_t count = 0;
    if (carried.count + reading->context.count > 0)
        ids[count++] = t->vocabulary.start_of_previous;
    append(ids, &count, carried, limit);
    append(ids, &count, reading->context, limit - carried.count);
    *start = (int32_t)count;
    count += (size_t)gw_write_opening(&t->vocabulary, reading->guess.language, t->translates,
                                      !t->options.without_timestamps, ids + count);
    append(ids, &count, t->prefix, t->prefix.count);
    *out = (gw_id_list){ids, count};
    return GW_OK;
}

static gw_status measure_repetition(const batch *b, gw_reading *reading, gw_error *err)
{
    const gw_speech_vocabulary *vocabulary = &b->transcriber->vocabulary;
    gw_span text;
    GW_TRY(gw_speech_decode(vocabulary, reading->tokens, vocabulary->first_timestamp, b->memory, &text, err));
    text = gw_trim_spaces(text);
    uLongf size = compressBound(text.size);
    Bytef *compressed = gw_arena_alloc(b->memory, size, 1);
    if (!compressed || compress(compressed, &size, (const Bytef *)text.data, text.size) != Z_OK)
        return GW_OUT_OF_MEMORY(err);
    reading->compression_ratio = (double)text.size / (double)size;
    reading->loops = reading->compression_ratio > b->transcriber->options.compression_ratio_threshold;
    return GW_OK;
}

static gw_status keep_result(const batch *b, gw_searcher *searcher, int32_t input, gw_reading *reading, gw_error *err)
{
    const gw_hypothesis best = gw_searcher_hypothesis(searcher, input, 0);
    const size_t count = (size_t)best.id_count - (best.finish_reason == GW_FINISH_EOS);
    int32_t *ids = gw_arena_alloc(b->memory, count + 1, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    reading->tokens = (gw_id_list){memcpy(ids, best.ids, count * sizeof *ids), count};
    reading->avg_logprob = gw_searcher_sum(searcher, input, 0) / (double)(count + 1);
    b->transcriber->session->stats.generated_tokens += best.id_count;
    return measure_repetition(b, reading, err);
}

static void watch(void *context, gw_searcher *searcher)
{
    batch *b = context;
    b->cancelled = b->cancelled || gw_transcriber_check_cancel(b->transcriber, NULL) != GW_OK;
    if (b->cancelled)
        gw_searcher_cancel(searcher);
}

static gw_search_settings settings_for(const gw_transcriber *t, size_t attempt)
{
    gw_search_settings settings = t->search;
    if (t->options.temperature[attempt] > 0) {
        settings.sampling = true;
        settings.beams = (int32_t)gw_max(t->options.best_of, 1);
        settings.temperature = fmin(fmax(t->options.temperature[attempt], FLT_MIN), FLT_MAX);
        settings.seed = gw_mix(t->options.seed, attempt);
    }
    return settings;
}

/* Searches the windows in hand at the temperature of this attempt. */
static gw_status search(batch *b, size_t attempt, gw_error *err)
{
    const gw_transcriber *t = b->transcriber;
    const gw_search_settings settings = settings_for(t, attempt);
    gw_search_prompt *prompts = gw_arena_alloc(b->memory, (size_t)b->count, sizeof *prompts);
    int32_t *starts = gw_arena_alloc(b->memory, (size_t)b->count, sizeof *starts);
    float *no_speech = gw_arena_alloc(b->memory, (size_t)b->count, sizeof *no_speech);
    if (!prompts || !starts || !no_speech)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < b->count; i++)
        GW_TRY(write_prompt(b, &b->readings[b->places[i]], &prompts[i].tokens, &starts[i], err));

    /* The last token is never read, so it needs no position. */
    const int32_t limit = t->session->model->architecture.max_tokens + 1;
    const gw_window_search job = {.places = b->places,
                                  .search = {&settings, prompts, b->count, limit, t->request.cancel != NULL},
                                  .probe = {starts, t->vocabulary.no_speech, no_speech},
                                  .watch = watch,
                                  .context = b};
    gw_searcher *searcher = NULL;
    const gw_status status = gw_windows_search(t->session, &job, &searcher, err);
    GW_TRY(b->cancelled ? GW_FAIL(err, GW_CANCELLED, "cancelled") : status);
    for (int32_t i = 0; i < b->count; i++) {
        gw_reading *reading = &b->readings[b->places[i]];
        reading->temperature = t->options.temperature[attempt];
        reading->no_speech_prob = no_speech[i];
        GW_TRY(keep_result(b, searcher, i, reading, err));
    }
    return GW_OK;
}

/* A threshold of NAN fails every comparison, which turns its test off. */
bool gw_reading_lacks_speech(const gw_transcribe_options *options, const gw_reading *reading)
{
    return reading->no_speech_prob > options->no_speech_threshold &&
           !(reading->avg_logprob > options->logprob_threshold);
}

static bool fails(const gw_transcribe_options *options, const gw_reading *reading)
{
    if (reading->avg_logprob < options->logprob_threshold)
        return !gw_reading_lacks_speech(options, reading);
    return reading->loops;
}

static bool lacks_language(const gw_transcribe_options *options, const gw_reading *reading)
{
    (void)options;
    return reading->guess.language == GW_NO_LANGUAGE;
}

static bool loops_after_context(const gw_transcribe_options *options, const gw_reading *reading)
{
    return reading->loops && reading->context.count > 0 && !gw_reading_lacks_speech(options, reading);
}

/* Takes in hand those of the first `count` windows that are `wanted`, or all of them. Returns whether there are any. */
static bool choose(batch *b, int32_t count, bool (*wanted)(const gw_transcribe_options *, const gw_reading *))
{
    b->count = 0;
    for (int32_t place = 0; place < count; place++)
        if (!wanted || wanted(&b->transcriber->options, &b->readings[place]))
            b->places[b->count++] = place;
    return b->count > 0;
}

/* Earlier text is the usual cause of a loop that no temperature ends. */
static gw_status search_without_context(batch *b, gw_error *err)
{
    gw_reading *looping = gw_arena_alloc(b->memory, (size_t)b->count, sizeof *looping);
    if (!looping)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < b->count; i++) {
        looping[i] = b->readings[b->places[i]];
        b->readings[b->places[i]].context.count = 0;
    }
    GW_TRY(search(b, 0, err));
    for (int32_t i = 0; i < b->count; i++)
        if (b->readings[b->places[i]].loops)
            b->readings[b->places[i]] = looping[i];
    return GW_OK;
}

gw_status gw_read_windows(const gw_transcriber *transcriber, gw_reading *readings, int32_t count, gw_arena *memory,
                          gw_error *err)
{
    batch b = {transcriber, readings, memory, gw_arena_alloc(memory, (size_t)count, sizeof *b.places), 0, false};
    gw_window *windows = gw_arena_alloc(memory, (size_t)count, sizeof *windows);
    if (!b.places || !windows)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < count; i++)
        windows[i] = readings[i].window;
    GW_TRY(gw_windows_reserve(transcriber->session, count, err));
    GW_TRY(gw_windows_encode(transcriber->session, 0, windows, count, err));
    if (choose(&b, count, lacks_language))
        GW_TRY(detect_languages(&b, err));
    for (size_t attempt = 0; attempt < transcriber->options.temperature_count; attempt++)
        if (choose(&b, count, attempt == 0 ? NULL : fails))
            GW_TRY(search(&b, attempt, err));
    return choose(&b, count, loops_after_context) ? search_without_context(&b, err) : GW_OK;
}
