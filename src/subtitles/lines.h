/* A segment's text as lines, and the time at which any part of it is spoken. */
#pragma once

#include "text/bytes.h"

#include <godwit/subtitles.h>

/* Byte offsets in the text. */
typedef struct gw_range {
    size_t begin, end;
} gw_range;

typedef struct gw_timed_range {
    gw_range range;
    int64_t start, end; /* in milliseconds */
} gw_timed_range;

/* A zeroed struct is empty. text.failed covers every allocation. */
typedef struct gw_lines {
    gw_bytes text; /* trimmed, with one space for each run of spaces and control characters */
    gw_bytes scratch;
    gw_timed_range *words; /* or one range for the whole text */
    size_t word_count, word_capacity;
    bool has_words;
    gw_range *lines;
    size_t count, capacity;
} gw_lines;

int64_t gw_milliseconds(double seconds);

void gw_lines_set(gw_lines *l, const gw_segment *segment);
/* Breaks the text by the descriptor's limits. `even` avoids a short last line. */
void gw_lines_break(gw_lines *l, const gw_subtitles_desc *desc, bool even);
/* When the text from this offset on starts, and when that before it ends. */
int64_t gw_lines_start(const gw_lines *l, size_t offset);
int64_t gw_lines_end(const gw_lines *l, size_t offset);
void gw_lines_release(gw_lines *l);
