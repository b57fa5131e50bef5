/* The arguments of Whisper's log-mel spectrogram. problem.h has the conventions. */
#pragma once

#include "base/common.h"

#include <math.h>

enum {
    GW_MEL_RATE = 16000,              /* samples a second */
    GW_MEL_HOP = 160,                 /* samples from one frame to the next */
    GW_MEL_FRAME = 400,               /* samples that a frame covers */
    GW_MEL_MARGIN = GW_MEL_FRAME / 2, /* of them, those before its centre */
    GW_MEL_FREQUENCIES = GW_MEL_FRAME / 2 + 1
};

/* The samples that this many frames stand for, with a margin on each side. */
GW_INLINE int64_t gw_mel_samples(int64_t frames)
{
    return frames * GW_MEL_HOP + GW_MEL_FRAME;
}

/* How one window's logarithms become features. */
typedef struct gw_mel_range {
    int32_t frames; /* the features of later frames are 0 */
    float peak; /* the log10 of the recording's largest band, as far as it is known; the window's own may raise it */
} gw_mel_range;

/* Each frequency lies under at most two triangles, so a bank has few weights. */
typedef struct gw_mel_band {
    int32_t first, count; /* of its frequencies */
    int32_t weights;      /* where its own begin */
} gw_mel_band;

typedef struct gw_mel_tables {
    float hann[GW_MEL_FRAME];
    float cosines[GW_MEL_FRAME], sines[GW_MEL_FRAME]; /* of 2 pi i / GW_MEL_FRAME */
    float weights[2 * GW_MEL_FREQUENCIES];
} gw_mel_tables;

/* With e the energy of a band in a frame, l = log10(max(e, 1e-10)) and p the larger of the window's range.peak and its
 * highest l, a feature is (max(l, p - 8) + 4) / 4. */
typedef struct gw_log_mel_problem {
    int64_t windows, frames, bins;
    const gw_mel_tables *tables;
    const gw_mel_band *bands;   /* [bins] */
    const float *samples;       /* [windows, gw_mel_samples(frames)] */
    const gw_mel_range *ranges; /* [windows] */
    float *features;            /* [windows, bins, frames] */
    float *peaks;               /* [windows]: each one's p */
} gw_log_mel_problem;

/* Both processors take the Fourier transform in two stages. With sample n = RADIX a + b and w = e^(-2 pi i / FRAME),
 *
 *     Y[r][b] = sum over a of x[RADIX a + b] w^(RADIX a r),     X[k] = sum over b of Y[k % RADIX][b] w^(b k).
 *
 * The samples are real, so Y[RADIX - r] is the conjugate of Y[r], and only GW_MEL_RESIDUES of them are computed.
 * A tile is the frames that go through this together; the workspace holds each tile's highest logarithm. */
enum { GW_MEL_RADIX = 20, GW_MEL_RESIDUES = GW_MEL_RADIX / 2 + 1, GW_MEL_TILE = 8 };

GW_INLINE int64_t gw_mel_tiles(const gw_log_mel_problem *mel)
{
    return gw_ceil_div(mel->frames, GW_MEL_TILE);
}

/* Steps an index into the tables of angles, by less than a whole turn. */
GW_INLINE int gw_mel_advance(int angle, int step)
{
    return angle + step - (angle + step >= GW_MEL_FRAME ? GW_MEL_FRAME : 0);
}

GW_INLINE float gw_mel_logarithm(float energy)
{
    return energy > 1e-10F ? log10f(energy) : -10;
}

GW_INLINE float gw_mel_feature(float logarithm, float peak)
{
    return ((logarithm > peak - 8 ? logarithm : peak - 8) + 4) / 4;
}
