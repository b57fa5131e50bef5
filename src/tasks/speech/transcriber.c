#include "tasks/speech/transcriber.h"

#include "audio/tape.h"
#include "tasks/windows.h"

#include <stdio.h>

enum { MAX_BATCH = 1024, MAX_LOOK_AHEAD = 24 * 60 * 60, LEAST_POSITIONS = 16 };

static const double default_temperatures[] = {0, 0.2, 0.4, 0.6, 0.8, 1};
static const int32_t default_suppressed[] = {-1};

static const gw_transcribe_request default_request = {.size = sizeof default_request};
static const gw_transcribe_options default_options = {
    .size = sizeof default_options,
    .task = "transcribe",
    .temperature = default_temperatures,
    .temperature_count = GW_COUNT(default_temperatures),
    .compression_ratio_threshold = 2.4,
    .logprob_threshold = -1,
    .no_speech_threshold = 0.6,
    .patience = NAN,
    .length_penalty = NAN,
    .max_initial_timestamp = 1,
    .suppress_tokens = default_suppressed,
    .suppress_token_count = GW_COUNT(default_suppressed),
    .prepend_punctuations = "\"'“¿([{-",
    .append_punctuations = "\"'.。,，!！?？:：”)]}、",
    .hallucination_silence_threshold = NAN,
    .condition_on_previous_text = 1,
    .suppress_blank = 1,
    .skip_silence = 1,
    .look_ahead = 180,
};

void gw_transcribe_options_init(gw_transcribe_options *options, size_t size)
{
    gw_desc_write(options, size, &default_options, sizeof default_options);
}

void gw_transcribe_request_init(gw_transcribe_request *request, size_t size)
{
    gw_desc_write(request, size, &default_request, sizeof default_request);
}

static void warn(const gw_transcriber *t, const char *message)
{
    if (t->request.warning)
        t->request.warning(t->request.user, message);
}

/* NAN, which stands for none, passes. */
static gw_status check_range(const char *name, double value, double least, double most, gw_error *err)
{
    if (value < least && isinf(most))
        return GW_FAIL(err, GW_INVALID, "%s is %.10g, and must be at least %g", name, value, least);
    if (value < least || value > most)
        return GW_FAIL(err, GW_INVALID, "%s is %.10g, and must be from %g to %g", name, value, least, most);
    return GW_OK;
}

static gw_status check_numbers(const gw_transcribe_options *o, gw_error *err)
{
    GW_TRY(check_range("beam_size", o->beam_size, 0, GW_MAX_BEAMS, err));
    GW_TRY(check_range("best_of", o->best_of, 0, GW_MAX_BEAMS, err));
    GW_TRY(check_range("batch_size", o->batch_size, 0, MAX_BATCH, err));
    GW_TRY(check_range("look_ahead", o->look_ahead, 0, MAX_LOOK_AHEAD, err));
    GW_TRY(check_range("length_penalty", o->length_penalty, 0, 1, err));
    GW_TRY(check_range("no_speech_threshold", o->no_speech_threshold, 0, INFINITY, err));
    GW_TRY(check_range("compression_ratio_threshold", o->compression_ratio_threshold, 0, INFINITY, err));
    GW_TRY(check_range("max_initial_timestamp", o->max_initial_timestamp, 0, INFINITY, err));
    GW_TRY(check_range("hallucination_silence_threshold", o->hallucination_silence_threshold, 0, INFINITY, err));
    if (!isnan(o->hallucination_silence_threshold) && !o->word_timestamps)
        return GW_FAIL(err, GW_INVALID, "hallucination_silence_threshold needs word_timestamps");
    return GW_OK;
}

static gw_status check_lists(const gw_transcribe_options *o, gw_error *err)
{
    if (!o->temperature || o->temperature_count == 0)
        return GW_FAIL(err, GW_INVALID, "temperature has no values, and needs at least one");
    if ((o->suppress_token_count && !o->suppress_tokens) || (o->clip_timestamp_count && !o->clip_timestamps))
        return GW_FAIL(err, GW_INVALID, "suppress_tokens or clip_timestamps is NULL, but its count is not 0");
    for (size_t i = 0; i < o->temperature_count; i++)
        if (!(o->temperature[i] >= 0) || isinf(o->temperature[i]))
            return GW_FAIL(err, GW_INVALID, "temperature holds %g, and must be finite and at least 0",
                           o->temperature[i]);
    for (size_t i = 0; i < o->clip_timestamp_count; i++)
        if (!(o->clip_timestamps[i] >= (i > 0 ? o->clip_timestamps[i - 1] : 0)))
            return GW_FAIL(err, GW_INVALID, "clip_timestamps holds %g at index %zu, and must ascend from 0 or later",
                           o->clip_timestamps[i], i);
    return GW_OK;
}

static gw_status read_task(gw_transcriber *t, gw_error *err)
{
    const gw_transcribe_options *o = &t->options;
    t->translates = o->task && strcmp(o->task, "translate") == 0;
    if (t->translates && !t->vocabulary.multilingual)
        return GW_FAIL(err, GW_INVALID, "task is translate, but the model knows only English");
    if (t->translates && o->word_timestamps)
        warn(t, "a translation's words are not those spoken, so their times are rough");
    t->language = t->vocabulary.multilingual ? GW_NO_LANGUAGE : 0;
    return o->language ? gw_find_language(&t->vocabulary, o->language, &t->language, err) : GW_OK;
}

static gw_status check_text(const char *name, const char *text, gw_error *err)
{
    if (text && gw_utf8_prefix(gw_span_of(text)) < strlen(text))
        return GW_FAIL(err, GW_INVALID, "%s is not UTF-8, from byte %zu on", name, gw_utf8_prefix(gw_span_of(text)));
    return GW_OK;
}

/* As the model would have written it: after one space. */
static gw_status encode_option(gw_transcriber *t, const char *name, const char *text, gw_id_list *out, gw_error *err)
{
    const gw_span trimmed = gw_trim_spaces(gw_span_of(text ? text : ""));
    if (trimmed.size == 0)
        return GW_OK;
    char *spaced = gw_arena_alloc(&t->memory, trimmed.size + 1, 1);
    if (!spaced)
        return GW_OUT_OF_MEMORY(err);
    spaced[0] = ' ';
    memcpy(spaced + 1, trimmed.data, trimmed.size);
    GW_TRY(gw_speech_encode(&t->vocabulary, (gw_span){spaced, trimmed.size + 1}, &t->memory, out, err));
    for (size_t i = 0; i < out->count; i++)
        if (out->ids[i] >= t->vocabulary.end_of_text)
            return GW_FAIL(err, GW_INVALID, "%s holds one of the model's markers, written <|...|>; take it out", name);
    return GW_OK;
}

static gw_status read_texts(gw_transcriber *t, gw_error *err)
{
    const size_t limit = (size_t)t->context_limit;
    GW_TRY(encode_option(t, "prefix", t->options.prefix, &t->prefix, err));
    if (t->prefix.count > limit - GW_MAX_OPENING)
        return GW_FAIL(err, GW_INVALID, "prefix has %zu tokens, and may have %zu", t->prefix.count,
                       limit - GW_MAX_OPENING);
    gw_id_list *prompt = &t->initial_prompt;
    GW_TRY(encode_option(t, "initial_prompt", t->options.initial_prompt, prompt, err));
    if (prompt->count > limit) {
        char message[128];
        (void)snprintf(message, sizeof message, "the initial prompt has %zu tokens, and only its last %zu are used",
                       prompt->count, limit);
        warn(t, message);
        *prompt = (gw_id_list){prompt->ids + prompt->count - limit, limit};
    }
    return GW_OK;
}

static gw_status list_suppressed(gw_transcriber *t, int32_t vocabulary_size, gw_error *err)
{
    const gw_transcribe_options *o = &t->options;
    const gw_speech_vocabulary *v = &t->vocabulary;
    const int32_t markers[] = {v->start,     v->translate,    v->transcribe, v->start_of_lm, v->start_of_previous,
                               v->no_speech, v->no_timestamps};
    gw_id_list symbols = {0};
    for (size_t i = 0; i < o->suppress_token_count; i++) {
        GW_TRY(check_range("an id in suppress_tokens", o->suppress_tokens[i], -1, vocabulary_size - 1, err));
        if (o->suppress_tokens[i] < 0 && !symbols.ids)
            GW_TRY(gw_non_speech_tokens(v, &t->memory, &symbols, err));
    }
    int32_t *ids = gw_arena_alloc(&t->memory, GW_COUNT(markers) + symbols.count + o->suppress_token_count, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    /* The ban on the last marker is one of the timestamp rules. */
    size_t count = GW_COUNT(markers) - (o->without_timestamps != 0);
    memcpy(ids, markers, sizeof markers);
    for (size_t i = 0; i < symbols.count; i++)
        ids[count++] = symbols.ids[i];
    for (size_t i = 0; i < o->suppress_token_count; i++)
        if (o->suppress_tokens[i] >= 0)
            ids[count++] = o->suppress_tokens[i];
    t->search.suppressed = (gw_id_list){ids, count};
    return GW_OK;
}

static gw_status count_endings(const gw_transcribe_options *o, int32_t *out, gw_error *err)
{
    *out = (int32_t)gw_max(o->beam_size, 1);
    if (isnan(o->patience))
        return GW_OK;
    if (o->beam_size == 0)
        return GW_FAIL(err, GW_INVALID, "patience needs beam_size");
    const double endings = nearbyint(o->beam_size * o->patience);
    if (endings < 1)
        return GW_FAIL(err, GW_INVALID, "patience is %g, which with %d beams waits for no hypothesis", o->patience,
                       o->beam_size);
    if (endings > 1 && o->beam_size == 1)
        return GW_FAIL(err, GW_UNSUPPORTED, "a patience of %g needs a beam_size of 2 or more", o->patience);
    *out = (int32_t)fmin(endings, INT32_MAX);
    return GW_OK;
}

gw_status gw_transcribe_options_check(const gw_transcribe_options *options, gw_error *err)
{
    gw_transcribe_options o = default_options;
    int32_t endings;
    GW_TRY(gw_desc_read(&o, sizeof o, options, "gw_transcribe_options", err));
    GW_TRY(check_numbers(&o, err));
    GW_TRY(check_lists(&o, err));
    if (o.task && strcmp(o.task, "transcribe") != 0 && strcmp(o.task, "translate") != 0)
        return GW_FAIL(err, GW_INVALID, "task is \"%s\", and must be transcribe or translate", o.task);
    GW_TRY(check_text("initial_prompt", o.initial_prompt, err));
    GW_TRY(check_text("prefix", o.prefix, err));
    GW_TRY(check_text("prepend_punctuations", o.prepend_punctuations, err));
    GW_TRY(check_text("append_punctuations", o.append_punctuations, err));
    return count_endings(&o, &endings, err);
}

static gw_status prepare_search(gw_transcriber *t, const gw_architecture *architecture, gw_error *err)
{
    const gw_transcribe_options *o = &t->options;
    const int32_t size = architecture->vocabulary_size, positions = architecture->max_tokens;
    /* As in OpenAI's code, 0 is no limit. */
    const double latest_opening =
        o->max_initial_timestamp > 0 ? o->max_initial_timestamp / gw_seconds(GW_FRAMES_A_TIMESTAMP) : size;
    t->search = (gw_search_settings){
        .beams = (int32_t)gw_max(o->beam_size, 1),
        .returned = 1,
        .max_new_tokens = o->sample_len ? o->sample_len : positions / 2,
        .max_length = -1,
        .min_new_tokens = -1,
        .min_length = -1,
        .length_penalty = o->length_penalty,
        .repetition_penalty = 1,
        .temperature = 1,
        .top_p = 1,
        .eos = {&t->vocabulary.end_of_text, 1},
        .rules = GW_RULES_OPENAI,
        .first_timestamp = o->without_timestamps ? size : t->vocabulary.first_timestamp,
        .opening_timestamps = (int32_t)fmin(nearbyint(latest_opening), size) + 1,
    };
    /* Aligning puts the text between an opening and EOT. */
    if (o->word_timestamps)
        t->search.max_new_tokens = (int32_t)gw_min(t->search.max_new_tokens, positions - GW_MAX_OPENING - 1);
    GW_TRY(count_endings(o, &t->search.wanted_endings, err));
    if (o->suppress_blank)
        GW_TRY(gw_speech_encode(&t->vocabulary, gw_span_of(" <|endoftext|>"), &t->memory,
                                &t->search.suppressed_at_first, err));
    return list_suppressed(t, size, err);
}

gw_status gw_transcriber_prepare(gw_session *session, const gw_transcribe_request *request,
                                 const gw_transcribe_options *options, gw_transcriber *out, gw_error *err)
{
    const gw_model *model = session->model;
    const gw_architecture *architecture = &model->architecture;
    *out = (gw_transcriber){.session = session,
                            .request = default_request,
                            .options = default_options,
                            .window_frames = architecture->speech.frames,
                            .context_limit = architecture->max_tokens / 2 - 1};
    GW_TRY(gw_require_speech(model, err));
    if (architecture->max_tokens < LEAST_POSITIONS)
        return GW_FAIL(err, GW_UNSUPPORTED, "%s has %d decoder positions, and transcription needs %d", model->dir,
                       architecture->max_tokens, LEAST_POSITIONS);
    GW_TRY(gw_desc_read(&out->request, sizeof out->request, request, "gw_transcribe_request", err));
    GW_TRY(gw_desc_read(&out->options, sizeof out->options, options, "gw_transcribe_options", err));
    if (out->request.count > 0 && !out->request.read)
        return GW_FAIL(err, GW_INVALID, "the request has %zu recordings, and no `read`", out->request.count);
    GW_TRY(gw_transcribe_options_check(options, err));
    GW_TRY(check_range("sample_len", out->options.sample_len, 0, architecture->max_tokens, err));
    GW_TRY(gw_speech_vocabulary_read(model, &out->memory, &out->vocabulary, err));
    GW_TRY(read_task(out, err));
    GW_TRY(prepare_search(out, architecture, err));
    GW_TRY(read_texts(out, err));
    const int32_t rows = (int32_t)gw_max(out->search.beams, out->options.best_of);
    out->batch_size = out->options.batch_size ? out->options.batch_size
                                              : gw_windows_batch_size(session, rows, out->search.max_new_tokens);
    return GW_OK;
}
