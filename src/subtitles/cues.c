/* SubRip and WebVTT. */
#include "subtitles/writer.h"

typedef struct dialect {
    char decimal_mark;
    bool numbered;
    void (*add_byte)(gw_bytes *out, gw_span text, size_t at);
} dialect;

static void add_vtt_byte(gw_bytes *out, gw_span text, size_t at)
{
    const char c = text.data[at];
    if (c == '&' || c == '<' || c == '>')
        gw_add_text(out, c == '&' ? "&amp;" : c == '<' ? "&lt;" : "&gt;");
    else
        gw_bytes_add_byte(out, (unsigned char)c);
}

/* Players take <i>, {\an8}, &lt; and \N for markup, and a line with an arrow for a time. */
static bool starts_srt_markup(gw_span text, size_t at)
{
    const gw_span rest = gw_slice(text, at + 1, text.size);
    switch (text.data[at]) {
    case '<':
        return memchr(rest.data, '>', rest.size);
    case '{':
        return memchr(rest.data, '}', rest.size);
    case '&':
        return memchr(rest.data, ';', rest.size) && rest.data[0] != ' ';
    case '\\':
        return true;
    default:
        return text.data[at] == '-' && at > 0 && text.data[at - 1] == '-' && gw_starts_with(rest, gw_span_of(">"));
    }
}

/* SubRip has no escapes, so a character that has no width breaks the markup up. */
static void add_srt_byte(gw_bytes *out, gw_span text, size_t at)
{
    enum { WORD_JOINER = 0x2060 };
    gw_bytes_add_byte(out, (unsigned char)text.data[at]);
    if (starts_srt_markup(text, at))
        gw_bytes_add_char(out, WORD_JOINER);
}

typedef struct cue {
    const gw_range *lines;
    size_t line_count;
    int64_t start, end;
    gw_range underlined;
} cue;

/* Cues never overlap, and players drop one of no length. */
static void write_cue(gw_subtitles *s, const dialect *d, const cue *c)
{
    gw_bytes *out = &s->out;
    const gw_span text = {s->lines.text.data, s->lines.text.size};
    const int64_t start = gw_max(c->start, s->last_end);
    s->last_end = gw_max(c->end, start + 1);
    if (d->numbered) {
        gw_add_digits(out, ++s->cues, 1);
        gw_add_text(out, "\n");
    }
    gw_add_clock(out, start, d->decimal_mark);
    gw_add_text(out, " --> ");
    gw_add_clock(out, s->last_end, d->decimal_mark);
    for (const gw_range *line = c->lines; line < c->lines + c->line_count; line++) {
        gw_add_text(out, "\n");
        for (size_t at = line->begin; at < line->end; at++) {
            const bool underlined = at >= c->underlined.begin && at < c->underlined.end;
            if (underlined && (at == line->begin || at == c->underlined.begin))
                gw_add_text(out, "<u>");
            d->add_byte(out, text, at);
            if (underlined && (at + 1 == line->end || at + 1 == c->underlined.end))
                gw_add_text(out, "</u>");
        }
    }
    gw_add_text(out, "\n\n");
}

/* The cue once for each of its words, until the next one starts. */
static void write_highlights(gw_subtitles *s, const dialect *d, const cue *whole)
{
    const gw_lines *l = &s->lines;
    const size_t begin = whole->lines[0].begin, end = whole->lines[whole->line_count - 1].end;
    cue c = *whole;
    for (size_t i = 0; i < l->word_count && l->words[i].range.begin < end; i++) {
        if (l->words[i].range.end <= begin)
            continue;
        c.underlined = l->words[i].range;
        c.end = c.underlined.end >= end ? whole->end : l->words[i + 1].start;
        write_cue(s, d, &c);
        c.start = c.end;
    }
}

static void write_cues(gw_subtitles *s, const dialect *d, const gw_segment *segment)
{
    gw_lines *l = &s->lines;
    gw_lines_break(l, &s->desc, true);
    const size_t most = s->desc.max_line_count ? (size_t)s->desc.max_line_count : l->count;
    for (size_t first = 0; first < l->count && !l->text.failed; first += most) {
        const bool is_last = first + most >= l->count;
        const cue c = {
            .lines = l->lines + first,
            .line_count = is_last ? l->count - first : most,
            .start = first == 0 ? gw_milliseconds(segment->start) : gw_lines_start(l, l->lines[first].begin),
            .end = is_last ? gw_milliseconds(segment->end) : gw_lines_end(l, l->lines[first + most - 1].end),
        };
        (s->desc.highlight_words && l->has_words ? write_highlights : write_cue)(s, d, &c);
    }
}

void gw_write_srt(gw_subtitles *s, const gw_segment *segment)
{
    write_cues(s, &(dialect){.decimal_mark = ',', .numbered = true, .add_byte = add_srt_byte}, segment);
}

void gw_write_vtt(gw_subtitles *s, const gw_segment *segment)
{
    write_cues(s, &(dialect){.decimal_mark = '.', .add_byte = add_vtt_byte}, segment);
}
