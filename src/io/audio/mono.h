/* Turns a decoder's frames into one channel at the wanted rate. */
#pragma once

#include "io/audio/decoder.h"

enum { GW_MONO_WARNINGS = 3 };

typedef struct gw_mono {
    gw_audio_decoder decoder;
    int32_t channel;
    gw_soxr_calls soxr;
    soxr_t resampler; /* NULL where the rates are equal */

    float *block; /* frames, then mixed in place */
    size_t used, count;
    bool last_block, cancellation_seen, excess_seen;
    gw_status status; /* of the last block, with its reason in `failure` */
    gw_error failure;

    gw_error warnings[GW_MONO_WARNINGS];
    _Atomic size_t warning_count; /* another thread may read the warnings below it */
} gw_mono;

/* Opens m->decoder too. Close it after a failure too. */
gw_status gw_mono_open(gw_mono *m, int32_t channel, int32_t sample_rate, gw_error *err);
/* 0 at the end, when m->status says whether it is the file's. */
size_t gw_mono_read(gw_mono *m, float *samples, size_t capacity);
void gw_mono_close(gw_mono *m);
