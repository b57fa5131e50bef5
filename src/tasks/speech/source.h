/* A recording's samples, read as they are needed, and the windows in them that are worth decoding. */
#pragma once

#include "audio/tape.h"
#include "tasks/speech/transcriber.h"

typedef struct gw_speech_source {
    const gw_transcriber *transcriber;
    size_t recording;
    gw_tape tape;
    float peak;       /* as in gw_mel_range */
    int64_t measured; /* the frames that the peak covers */
    bool opened;      /* `read` has been called */
    gw_status status; /* a failure to read ends the tape, and is kept for the recording's summary */
    gw_error failure;
} gw_speech_source;

/* Moves *seek past a silence, and gives the number of frames from there that the next window holds: 0 if none is left
 * before *end, which it lowers to the recording's end once that is known. It looks in `excerpt`, if that has samples,
 * and otherwise reads on. `spare` has room for a window's samples. */
gw_status gw_source_find_window(gw_speech_source *source, const gw_tape *excerpt, int64_t *seek, int64_t *end,
                                float *spare, int32_t *frames, gw_error *err);

/* Reads the rest, for its duration alone. */
gw_status gw_source_drain(gw_speech_source *source, gw_error *err);
