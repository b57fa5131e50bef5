/* The part of a recording that is in memory. Samples arrive at its end and are forgotten at its start. Positions are
 * frames of GW_MEL_HOP samples, counted from the recording's start. A zeroed tape is empty. */
#pragma once

#include "base/status.h"
#include "problem/log_mel.h"

enum { GW_FRAMES_A_SECOND = GW_MEL_RATE / GW_MEL_HOP };

typedef struct gw_tape {
    float *samples;
    float *levels; /* each whole frame's variance */
    size_t sample_capacity, level_capacity;
    int64_t first;      /* the frame at which both arrays begin */
    int64_t needed;     /* frames before this one may be forgotten */
    int64_t sample_end; /* counted from the recording's start */
    float loudest;      /* of all the levels so far */
    bool ended;
} gw_tape;

void gw_tape_release(gw_tape *tape);

static inline int64_t gw_tape_frames(const gw_tape *tape)
{
    return tape->sample_end / GW_MEL_HOP;
}

static inline double gw_seconds(int64_t frames)
{
    return (double)frames / GW_FRAMES_A_SECOND;
}

/* Where the next `count` samples may be written, or NULL. */
float *gw_tape_room(gw_tape *tape, size_t count);

/* Takes in samples that were written there, up to one that cannot be sound, which is a failure. */
gw_status gw_tape_accept(gw_tape *tape, size_t count, gw_error *err);

/* The gw_mel_samples(frames) samples around some frames: mirrored before the recording's start, and zero after the
 * tape's end. They are the tape's own, until it next changes, or else are written to `spare`. */
const float *gw_tape_view(const gw_tape *tape, int64_t first, int64_t frames, float *spare);

/* Copies as much of these frames as the tape holds into a tape of their own, which has ended. */
gw_status gw_tape_excerpt(const gw_tape *tape, int64_t first, int64_t end, gw_tape *out, gw_error *err);
