/* One recording's segments as text, subtitles or records, written as they come.
 *
 *     gw_subtitles_create(&desc, &subtitles, &err);
 *     ... for each segment: gw_subtitles_add(subtitles, segment, &err); fputs(gw_subtitles_take(subtitles, NULL),
 * file); gw_subtitles_finish(subtitles, summary, &err); fputs(gw_subtitles_take(subtitles, NULL), file);
 *
 * What has been taken is always a valid file, and no spoken text is read as markup, a time or a formula. */
#ifndef GODWIT_SUBTITLES_H
#define GODWIT_SUBTITLES_H

#include <godwit/transcribe.h>

typedef struct gw_subtitles gw_subtitles;

/* A limit of 0, the default, is none. A format refuses a limit that it has no use for. */
typedef struct gw_subtitles_desc {
    size_t size;
    const char *format;         /* "srt" (default), "vtt", "txt", "tsv", "jsonl", or "text": timed lines for people */
    const char *file;           /* the recording's name, which jsonl holds; default: NULL */
    int32_t max_line_width;     /* srt, vtt, txt: in characters; a longer word has a line to itself */
    int32_t max_words_per_line; /* srt, vtt, txt */
    int32_t max_line_count;     /* srt, vtt: a segment with more is split, at its words' times if it has them */
    int32_t highlight_words;    /* srt, vtt: underline each word while it is spoken, in segments that have words */
} gw_subtitles_desc;

GW_API void gw_subtitles_desc_init(gw_subtitles_desc *desc, size_t size);

/* No argument is retained, and desc may be NULL. On failure *out is NULL. */
GW_API gw_status gw_subtitles_create(const gw_subtitles_desc *desc, gw_subtitles **out, gw_error *err);
GW_API void gw_subtitles_destroy(gw_subtitles *subtitles);

/* Segments come in order. One of your own is zeroed, with `size`, its times and its text set. */
GW_API gw_status gw_subtitles_add(gw_subtitles *subtitles, const gw_segment *segment, gw_error *err);
/* jsonl's one line is written here, with an "error" if the summary has a reason. */
GW_API gw_status gw_subtitles_finish(gw_subtitles *subtitles, const gw_recording_summary *summary, gw_error *err);

/* The UTF-8 written since the last take, with a closing NUL and no other. It lasts until the next call. `size` may be
 * NULL. */
GW_API const char *gw_subtitles_take(gw_subtitles *subtitles, size_t *size);

#endif
