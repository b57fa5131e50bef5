/* A window's segments, from its tokens to their final times, and where the next window starts. */
#pragma once

#include "audio/tape.h"
#include "tasks/speech/reading.h"

typedef struct gw_draft_segment {
    double start, end;
    gw_id_list tokens;
    gw_word *words;
    size_t word_count;
} gw_draft_segment;

typedef struct gw_draft {
    const gw_reading *reading;
    gw_draft_segment *segments;
    size_t count;
    bool complete; /* it ends in text and one timestamp, which says that no speech follows in the window */
    int64_t next_seek;
    bool ends_passage; /* the little that follows a hallucination is not worth a window */
} gw_draft;

/* Cuts between pairs of timestamps. What follows the last pair is left to the next window, unless it is complete. */
gw_status gw_draft_cut(const gw_speech_vocabulary *vocabulary, const gw_reading *reading, gw_arena *memory,
                       gw_draft *out, gw_error *err);

/* Aligns the text with the window in `place`, and moves the segments' times to their words'. `last_speech` is when the
 * word before the window ended. */
gw_status gw_draft_add_words(const gw_transcriber *transcriber, int32_t place, double last_speech, gw_arena *memory,
                             gw_draft *draft, gw_error *err);

/* When the last word ends; without words, the last segment. There must be one. */
double gw_draft_end(const gw_draft *draft);

/* For a draft with words: drops an unlikely segment among silences of `threshold` seconds, and all after it. Returns
 * false if the window is to be read again from a later start. `end` is the last frame to transcribe, if it is known. */
bool gw_draft_drop_hallucinations(gw_draft *draft, double threshold, double last_speech, int32_t window_frames,
                                  int64_t end);

/* Whether `text` occurs in `marks`, which may be NULL. */
bool gw_is_among(gw_span text, const char *marks);

static inline int64_t gw_nearest_frame(double seconds)
{
    return (int64_t)nearbyint(seconds * GW_FRAMES_A_SECOND);
}
