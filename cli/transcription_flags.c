#include "transcription_flags.h"

#include "formats/file.h"
#include "options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *const format_names[] = {[TRANSCRIPT_TEXT] = "text", [TRANSCRIPT_TXT] = "txt",
                                           [TRANSCRIPT_SRT] = "srt",   [TRANSCRIPT_VTT] = "vtt",
                                           [TRANSCRIPT_TSV] = "tsv",   [TRANSCRIPT_JSONL] = "jsonl"};

void transcription_flags_init(transcription_flags *t)
{
    gw_transcribe_options_init(&t->options, sizeof t->options);
    gw_subtitles_desc_init(&t->lines, sizeof t->lines);
    t->channel = -1;
}

/* Leaves the list as it is if the flag was not given. */
static gw_status parse_list(transcription_flags *t, const char *name, const char *text, double lowest,
                            const double **list, size_t *count, gw_error *err)
{
    if (!text)
        return GW_OK;
    double *numbers = gw_arena_alloc(&t->lists, strlen(text) + 1, sizeof *numbers);
    if (!numbers)
        return GW_OUT_OF_MEMORY(err);
    *list = numbers;
    *count = 0;
    for (const char *at = text; *at; ++*count) {
        char *end;
        numbers[*count] = strtod(at, &end);
        if (end == at || (*end && *end != ',') || !isfinite(numbers[*count]) || numbers[*count] < lowest)
            return GW_FAIL(err, GW_INVALID, "%s takes numbers from %g up, with commas between them, not '%s'", name,
                           lowest, text);
        at = end + (*end == ',');
    }
    return GW_OK;
}

static gw_status settle_temperatures(transcription_flags *t, gw_error *err)
{
    enum { MOST_STEPS = 100 };
    gw_transcribe_options *o = &t->options;
    GW_TRY(parse_list(t, "--temperature", t->temperature, 0, &o->temperature, &o->temperature_count, err));
    if (o->temperature_count == 0)
        return GW_FAIL(err, GW_INVALID, "--temperature needs a number");
    if (!t->increment)
        return GW_OK;
    if (t->temperature && o->temperature_count > 1)
        return GW_FAIL(err, GW_INVALID, "--temperature-increment-on-fallback starts from one --temperature");
    o->temperature_count = 1;
    if (strcasecmp(t->increment, "none") == 0)
        return GW_OK;
    char *end;
    const double first = o->temperature[0], step = strtod(t->increment, &end);
    if (*end || !(step >= 1.0 / MOST_STEPS && step <= 1))
        return GW_FAIL(err, GW_INVALID,
                       "--temperature-increment-on-fallback takes a number from 0.01 to 1, or none, not '%s'",
                       t->increment);
    double *temperatures = gw_arena_alloc(&t->lists, MOST_STEPS + 1, sizeof *temperatures);
    if (!temperatures)
        return GW_OUT_OF_MEMORY(err);
    o->temperature = temperatures;
    o->temperature_count += (size_t)fmax((1 + 1e-6 - first) / step, 0);
    for (size_t i = 0; i < o->temperature_count; i++)
        temperatures[i] = first + step * (double)i;
    return GW_OK;
}

static gw_status settle_suppressed(transcription_flags *t, gw_error *err)
{
    gw_transcribe_options *o = &t->options;
    const double *numbers = NULL;
    GW_TRY(parse_list(t, "--suppress-tokens", t->suppress_tokens, -1, &numbers, &o->suppress_token_count, err));
    if (!numbers)
        return GW_OK;
    int32_t *ids = gw_arena_alloc(&t->lists, o->suppress_token_count + 1, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < o->suppress_token_count; i++) {
        if (numbers[i] > INT32_MAX || numbers[i] != floor(numbers[i]))
            return GW_FAIL(err, GW_INVALID, "--suppress-tokens takes token ids, not %g", numbers[i]);
        ids[i] = (int32_t)numbers[i];
    }
    o->suppress_tokens = ids;
    return GW_OK;
}

static gw_status settle_search(transcription_flags *t, gw_error *err)
{
    gw_transcribe_options *o = &t->options;
    if (o->task && strcmp(o->task, "transcribe") != 0 && strcmp(o->task, "translate") != 0)
        return GW_FAIL(err, GW_INVALID, "--task takes transcribe|translate, not '%s'", o->task);
    if (t->seed) {
        char *end;
        errno = 0;
        o->seed = strtoull(t->seed, &end, 10);
        if (!isdigit((unsigned char)t->seed[0]) || *end || errno)
            return GW_FAIL(err, GW_INVALID, "--seed takes a whole number of up to 64 bits, not '%s'", t->seed);
    }
    GW_TRY(settle_temperatures(t, err));
    GW_TRY(settle_suppressed(t, err));
    GW_TRY(
        parse_list(t, "--clip-timestamps", t->clip_timestamps, 0, &o->clip_timestamps, &o->clip_timestamp_count, err));
    return gw_transcribe_options_check(o, err);
}

static gw_status choose_format(options *opts, gw_error *err)
{
    static const char *const not_written[] = {".json", ".csv", ".ass", ".ssa", ".sub", ".lrc", ".ttml", ".npy"};
    transcription_flags *t = &opts->transcription;
    const char *dot = opts->output ? strrchr(opts->output, '.') : NULL;
    int named = 0;
    for (int format = TRANSCRIPT_TXT; dot && format < TRANSCRIPT_ALL; format++)
        if (strcasecmp(dot + 1, format_names[format]) == 0)
            named = format;
    /* Any text may go to a .txt file. */
    if (named > TRANSCRIPT_TXT && t->format && named != t->format)
        return GW_FAIL(err, GW_INVALID, "--format contradicts the extension of %s: change one of them", opts->output);
    for (size_t i = 0; dot && !t->format && i < GW_COUNT(not_written); i++)
        if (strcasecmp(dot, not_written[i]) == 0)
            return GW_FAIL(err, GW_INVALID,
                           "%s files are not written: use .txt, .srt, .vtt, .tsv or .jsonl, or choose a --format",
                           not_written[i]);
    if (!t->format)
        t->format = named ? named : t->folder ? TRANSCRIPT_TXT : TRANSCRIPT_TEXT;
    return GW_OK;
}

/* With --format all, a limit goes to the formats that have a use for it. */
static gw_status settle_formats(transcription_flags *t, gw_error *err)
{
    const bool all = t->format == TRANSCRIPT_ALL;
    t->format_count = all ? MOST_FORMATS : 1;
    for (size_t i = 0; i < t->format_count; i++) {
        const int format = all ? TRANSCRIPT_TXT + (int)i : t->format;
        gw_subtitles_desc *desc = &t->formats[i];
        *desc = t->lines;
        desc->format = format_names[format];
        if (all && format != TRANSCRIPT_SRT && format != TRANSCRIPT_VTT)
            desc->max_line_count = desc->highlight_words = 0;
        if (all && format > TRANSCRIPT_VTT)
            desc->max_line_width = desc->max_words_per_line = 0;
        gw_subtitles *trial;
        GW_TRY(gw_subtitles_create(desc, &trial, err));
        gw_subtitles_destroy(trial);
    }
    if (t->lines.highlight_words && !t->options.word_timestamps)
        return GW_FAIL(err, GW_INVALID, "--highlight-words needs --word-timestamps");
    return GW_OK;
}

/* OpenAI's command takes these short names, which on the hub would be someone else's models. */
static gw_status refuse_size_name(const char *model, gw_error *err)
{
    static const char *const sizes[] = {"tiny", "base", "small", "medium", "large", "turbo"};
    const size_t length = strcspn(model, ".-");
    for (size_t i = 0; i < GW_COUNT(sizes); i++)
        if (length == strlen(sizes[i]) && strncmp(model, sizes[i], length) == 0 && !strchr(model, '/') &&
            !gw_file_exists(model))
            return GW_FAIL(err, GW_INVALID, "there is no folder %s: did you mean openai/whisper-%s?", model,
                           strcmp(model, "turbo") == 0 ? "large-v3-turbo" : model);
    return GW_OK;
}

gw_status transcription_flags_settle(options *opts, gw_error *err)
{
    transcription_flags *t = &opts->transcription;
    if (opts->audio.count == 0)
        return GW_FAIL(err, GW_INVALID, "transcribe needs a MODEL, then AUDIO files, or - for standard input");
    GW_TRY(refuse_size_name(opts->model, err));
    for (size_t i = 0, dashes = 0; i < opts->audio.count; i++)
        if (strcmp(opts->audio.items[i], "-") == 0 && ++dashes > 1)
            return GW_FAIL(err, GW_INVALID, "- is given twice, and standard input can be read only once");
    if (t->folder && opts->output)
        return GW_FAIL(err, GW_INVALID, "give -o or --output-dir, not both");
    if (t->folder && !t->folder[0])
        return GW_FAIL(err, GW_INVALID, "--output-dir needs a folder's name");
    GW_TRY(choose_format(opts, err));
    if (!t->folder && t->format == TRANSCRIPT_ALL)
        return GW_FAIL(err, GW_INVALID, "--format all needs --output-dir");
    if (!t->folder && opts->audio.count > 1 && t->format >= TRANSCRIPT_SRT && t->format <= TRANSCRIPT_TSV)
        return GW_FAIL(err, GW_INVALID, "one %s file holds one recording: give --output-dir for a file each",
                       format_names[t->format]);
    GW_TRY(settle_formats(t, err));
    return settle_search(t, err);
}
