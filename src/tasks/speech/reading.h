/* What the model makes of a batch of windows: their language, and their tokens, tried until they pass the tests. */
#pragma once

#include "tasks/speech/transcriber.h"
#include "tasks/windows.h"

typedef struct gw_language_guess {
    int32_t language;
    double probability;
} gw_language_guess;

typedef struct gw_reading {
    /* Given: */
    int64_t seek; /* the window's first frame */
    gw_window window;
    gw_id_list context;      /* the earlier tokens; cleared where the window does better without them */
    gw_language_guess guess; /* detected, if it is GW_NO_LANGUAGE */

    /* Found: */
    gw_id_list tokens; /* without EOT */
    double temperature, avg_logprob, compression_ratio, no_speech_prob;
    bool loops;
} gw_reading;

/* Leaves window i encoded in place i. The tokens last as long as `memory`. */
gw_status gw_read_windows(const gw_transcriber *transcriber, gw_reading *readings, int32_t count, gw_arena *memory,
                          gw_error *err);

bool gw_reading_lacks_speech(const gw_transcribe_options *options, const gw_reading *reading);
