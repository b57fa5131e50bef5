/* What the formats share. Each writes to `out`, whose failure the public calls report. */
#pragma once

#include "subtitles/lines.h"

struct gw_subtitles {
    gw_subtitles_desc desc; /* without its strings */
    const struct gw_subtitle_format *format;
    char *file;
    gw_bytes out;
    gw_lines lines; /* of the segment in hand */
    bool finished;

    int64_t cues, last_end;  /* srt and vtt */
    gw_bytes text, segments; /* jsonl, until the end */
};

static inline void gw_add_text(gw_bytes *out, const char *text)
{
    gw_bytes_add(out, gw_span_of(text));
}

/* At least `digits` of them, whatever the locale. */
void gw_add_digits(gw_bytes *out, int64_t number, int digits);
/* 01:02:03.456 */
void gw_add_clock(gw_bytes *out, int64_t milliseconds, char decimal_mark);

void gw_write_srt(gw_subtitles *s, const gw_segment *segment);
void gw_write_vtt(gw_subtitles *s, const gw_segment *segment);
void gw_write_json_segment(gw_subtitles *s, const gw_segment *segment);
void gw_write_json_recording(gw_subtitles *s, const gw_recording_summary *summary);
