/* The table of formats, those that are plain lines, and the public calls. */
#include "base/status.h"
#include "subtitles/writer.h"

#include <stdio.h>

void gw_add_digits(gw_bytes *out, int64_t number, int digits)
{
    char text[24];
    (void)snprintf(text, sizeof text, "%0*lld", digits, (long long)number);
    gw_add_text(out, text);
}

void gw_add_clock(gw_bytes *out, int64_t milliseconds, char decimal_mark)
{
    char text[48];
    const long long seconds = milliseconds / 1000;
    (void)snprintf(text, sizeof text, "%02lld:%02lld:%02lld%c%03d", seconds / 3600, seconds / 60 % 60, seconds % 60,
                   decimal_mark, (int)(milliseconds % 1000));
    gw_add_text(out, text);
}

static void write_txt(gw_subtitles *s, const gw_segment *segment)
{
    (void)segment;
    gw_lines *l = &s->lines;
    gw_lines_break(l, &s->desc, false);
    for (size_t i = 0; i < l->count; i++) {
        gw_bytes_add(&s->out, gw_slice(gw_bytes_span(&l->text), l->lines[i].begin, l->lines[i].end));
        gw_add_text(&s->out, "\n");
    }
}

static void write_text(gw_subtitles *s, const gw_segment *segment)
{
    gw_add_text(&s->out, "[");
    gw_add_clock(&s->out, gw_milliseconds(segment->start), '.');
    gw_add_text(&s->out, " --> ");
    gw_add_clock(&s->out, gw_milliseconds(segment->end), '.');
    gw_add_text(&s->out, "]  ");
    write_txt(s, segment);
}

/* A spreadsheet runs a cell that opens with a sign, and readers take an opening quote for the cell's own. */
static void write_tsv(gw_subtitles *s, const gw_segment *segment)
{
    const gw_span text = gw_bytes_span(&s->lines.text), quote = gw_span_of("\"");
    gw_add_digits(&s->out, gw_milliseconds(segment->start), 1);
    gw_add_text(&s->out, "\t");
    gw_add_digits(&s->out, gw_milliseconds(segment->end), 1);
    gw_add_text(&s->out, strchr("=+-@", text.data[0]) ? "\t'" : "\t");
    if (gw_starts_with(text, quote)) {
        gw_bytes_add(&s->out, quote);
        gw_bytes_add_replacing(&s->out, text, quote, gw_span_of("\"\""));
        gw_bytes_add(&s->out, quote);
    } else {
        gw_bytes_add(&s->out, text);
    }
    gw_add_text(&s->out, "\n");
}

typedef struct gw_subtitle_format {
    const char *name, *header;
    bool has_lines, has_cues;
    void (*write)(gw_subtitles *s, const gw_segment *segment); /* never given a blank one */
    void (*finish)(gw_subtitles *s, const gw_recording_summary *summary);
} format;

static const format formats[] = {
    {"srt", "", true, true, gw_write_srt, NULL},
    {"vtt", "WEBVTT\n\n", true, true, gw_write_vtt, NULL},
    {"txt", "", true, false, write_txt, NULL},
    {"tsv", "start\tend\ttext\n", false, false, write_tsv, NULL},
    {"jsonl", "", false, false, gw_write_json_segment, gw_write_json_recording},
    {"text", "", false, false, write_text, NULL},
};

static const gw_subtitles_desc defaults = {.size = sizeof(gw_subtitles_desc), .format = "srt"};

void gw_subtitles_desc_init(gw_subtitles_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &defaults, sizeof defaults);
}

static gw_status choose_format(const gw_subtitles_desc *desc, const format **chosen, gw_error *err)
{
    const char *name = desc->format ? desc->format : defaults.format;
    const format *f = formats;
    while (strcmp(f->name, name) != 0)
        if (++f == formats + GW_COUNT(formats))
            return GW_FAIL(err, GW_INVALID, "format must be srt, vtt, txt, tsv, jsonl or text, not '%s'", name);
    if (desc->max_line_width < 0 || desc->max_words_per_line < 0 || desc->max_line_count < 0)
        return GW_FAIL(err, GW_INVALID, "a limit on lines cannot be negative");
    if (!f->has_lines && (desc->max_line_width || desc->max_words_per_line))
        return GW_FAIL(err, GW_INVALID, "limits on a line's length apply to srt, vtt and txt, not to %s", name);
    if (!f->has_cues && (desc->max_line_count || desc->highlight_words))
        return GW_FAIL(err, GW_INVALID, "a line count and highlighted words apply to srt and vtt, not to %s", name);
    *chosen = f;
    return GW_OK;
}

gw_status gw_subtitles_create(const gw_subtitles_desc *desc, gw_subtitles **out, gw_error *err)
{
    if (!out)
        return GW_FAIL(err, GW_INVALID, "gw_subtitles_create() needs a place for its result");
    *out = NULL;
    gw_subtitles made = {.desc = defaults};
    GW_TRY(gw_desc_read(&made.desc, sizeof made.desc, desc, "gw_subtitles_desc", err));
    GW_TRY(choose_format(&made.desc, &made.format, err));
    gw_subtitles *s = gw_alloc(1, sizeof *s);
    if (!s)
        return GW_OUT_OF_MEMORY(err);
    *s = made;
    s->desc.format = s->desc.file = NULL;
    s->file = made.desc.file ? gw_strdup(made.desc.file) : NULL;
    gw_add_text(&s->out, s->format->header);
    if (s->out.failed || (made.desc.file && !s->file)) {
        gw_subtitles_destroy(s);
        return GW_OUT_OF_MEMORY(err);
    }
    *out = s;
    return GW_OK;
}

void gw_subtitles_destroy(gw_subtitles *subtitles)
{
    if (!subtitles)
        return;
    gw_lines_release(&subtitles->lines);
    gw_free(subtitles->out.data);
    gw_free(subtitles->text.data);
    gw_free(subtitles->segments.data);
    gw_free(subtitles->file);
    gw_free(subtitles);
}

static gw_status check_part(const char *text, double start, double end, gw_error *err)
{
    if (!text)
        return GW_FAIL(err, GW_INVALID, "a segment or a word has no text");
    if (!(start >= 0 && start <= end && end < 1e10))
        return GW_FAIL(err, GW_INVALID, "a segment or a word cannot run from %g s to %g s", start, end);
    return GW_OK;
}

/* Leaves no half of a cue behind. */
static gw_status end_write(gw_subtitles *s, size_t size_before, gw_error *err)
{
    s->out.failed |= s->lines.text.failed;
    if (!s->out.failed && gw_bytes_room(&s->out, 1))
        return GW_OK;
    s->out.size = size_before;
    return GW_OUT_OF_MEMORY(err);
}

gw_status gw_subtitles_add(gw_subtitles *subtitles, const gw_segment *segment, gw_error *err)
{
    if (!subtitles || !segment || subtitles->finished)
        return GW_FAIL(err, GW_INVALID, "gw_subtitles_add() needs a segment, and subtitles that are not finished");
    gw_segment full = {0};
    GW_TRY(gw_desc_read(&full, sizeof full, segment, "gw_segment", err));
    if ((full.word_count && !full.words) || (full.token_count && !full.tokens))
        return GW_FAIL(err, GW_INVALID, "a segment counts words or tokens that it does not have");
    GW_TRY(check_part(full.text, full.start, full.end, err));
    for (size_t i = 0; i < full.word_count; i++)
        GW_TRY(check_part(full.words[i].text, full.words[i].start, full.words[i].end, err));
    const size_t size_before = subtitles->out.size;
    gw_lines_set(&subtitles->lines, &full);
    if (subtitles->lines.text.size > 0 && !subtitles->lines.text.failed)
        subtitles->format->write(subtitles, &full);
    return end_write(subtitles, size_before, err);
}

gw_status gw_subtitles_finish(gw_subtitles *subtitles, const gw_recording_summary *summary, gw_error *err)
{
    if (!subtitles || !summary || subtitles->finished)
        return GW_FAIL(err, GW_INVALID, "gw_subtitles_finish() needs a summary, and subtitles that are not finished");
    gw_recording_summary full = {0};
    GW_TRY(gw_desc_read(&full, sizeof full, summary, "gw_recording_summary", err));
    const size_t size_before = subtitles->out.size;
    subtitles->finished = true;
    if (subtitles->format->finish)
        subtitles->format->finish(subtitles, &full);
    return end_write(subtitles, size_before, err);
}

const char *gw_subtitles_take(gw_subtitles *subtitles, size_t *size)
{
    const size_t taken = subtitles ? subtitles->out.size : 0;
    if (size)
        *size = taken;
    if (taken == 0)
        return "";
    subtitles->out.data[taken] = '\0'; /* a buffer always has a byte to spare */
    subtitles->out.size = 0;
    return subtitles->out.data;
}
