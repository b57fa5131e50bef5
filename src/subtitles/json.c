/* A recording as one line of JSON, with the keys of OpenAI's result. */
#include "subtitles/writer.h"

#include <math.h>
#include <stdio.h>

/* Some readers also end a line at U+0085, U+2028 and U+2029. */
static void add_escaped(gw_subtitles *s, gw_bytes *out, gw_span raw)
{
    gw_bytes *mended = &s->lines.scratch;
    gw_bytes_clear(mended);
    gw_bytes_add_mended(mended, raw);
    out->failed |= mended->failed;
    const gw_span valid = gw_bytes_span(mended);
    for (size_t at = 0; at < valid.size;) {
        const int32_t c = gw_next_char(valid, &at);
        if (c < 0x20 || (c >= 0x7F && c < 0xA0) || c == 0x2028 || c == 0x2029) {
            char escape[16];
            (void)snprintf(escape, sizeof escape, "\\u%04x", (unsigned)c);
            gw_add_text(out, escape);
            continue;
        }
        if (c == '"' || c == '\\')
            gw_bytes_add_byte(out, '\\');
        gw_bytes_add_char(out, c);
    }
}

/* `lead` is everything before the value. */
static void add_string(gw_subtitles *s, gw_bytes *out, const char *lead, gw_span text)
{
    gw_add_text(out, lead);
    gw_add_text(out, text.data ? "\"" : "null");
    if (text.data) {
        add_escaped(s, out, text);
        gw_add_text(out, "\"");
    }
}

static void add_name(gw_subtitles *s, const char *lead, const char *name)
{
    add_string(s, &s->out, lead, (gw_span){name, name ? strlen(name) : 0});
}

static void add_integer(gw_bytes *out, const char *lead, int64_t number)
{
    gw_add_text(out, lead);
    gw_add_digits(out, number, 1);
}

/* To seven places, which hold the time of any sample. */
static void add_real(gw_bytes *out, const char *lead, double number)
{
    enum { PLACES = 7, SCALE = 10000000 };
    gw_add_text(out, lead);
    if (!(fabs(number) < 1e11)) {
        gw_add_text(out, "null");
        return;
    }
    const int64_t scaled = llround(fabs(number) * SCALE);
    int64_t fraction = scaled % SCALE;
    int places = PLACES;
    for (; places > 1 && fraction % 10 == 0; places--)
        fraction /= 10;
    add_integer(out, number < 0 ? "-" : "", scaled / SCALE);
    gw_add_text(out, ".");
    gw_add_digits(out, fraction, places);
}

void gw_write_json_segment(gw_subtitles *s, const gw_segment *segment)
{
    gw_bytes *out = &s->segments;
    const gw_span text = {segment->text, segment->text_size};
    gw_bytes_add(&s->text, text);
    add_integer(out, out->size ? ",{\"id\":" : "{\"id\":", segment->id);
    add_integer(out, ",\"seek\":", segment->seek);
    add_real(out, ",\"start\":", segment->start);
    add_real(out, ",\"end\":", segment->end);
    add_string(s, out, ",\"text\":", text);
    gw_add_text(out, ",\"tokens\":[");
    for (size_t i = 0; i < segment->token_count; i++)
        add_integer(out, i ? "," : "", segment->tokens[i]);
    add_real(out, "],\"temperature\":", segment->temperature);
    add_real(out, ",\"avg_logprob\":", segment->avg_logprob);
    add_real(out, ",\"compression_ratio\":", segment->compression_ratio);
    add_real(out, ",\"no_speech_prob\":", segment->no_speech_prob);
    gw_add_text(out, ",\"words\":[");
    for (size_t i = 0; i < segment->word_count; i++) {
        const gw_word *word = &segment->words[i];
        add_string(s, out, i ? ",{\"word\":" : "{\"word\":", (gw_span){word->text, word->text_size});
        add_real(out, ",\"start\":", word->start);
        add_real(out, ",\"end\":", word->end);
        add_real(out, ",\"probability\":", word->probability);
        gw_add_text(out, "}");
    }
    gw_add_text(out, "]}");
    s->out.failed |= out->failed || s->text.failed;
}

void gw_write_json_recording(gw_subtitles *s, const gw_recording_summary *summary)
{
    add_name(s, "{\"file\":", s->file);
    if (summary->reason)
        add_name(s, ",\"error\":", summary->reason);
    add_string(s, &s->out, ",\"text\":", gw_bytes_span(&s->text));
    add_name(s, ",\"language\":", summary->language);
    add_real(&s->out, ",\"duration\":", summary->duration);
    gw_add_text(&s->out, ",\"segments\":[");
    gw_bytes_add(&s->out, gw_bytes_span(&s->segments));
    gw_add_text(&s->out, "]}\n");
}
