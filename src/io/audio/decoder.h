/* A file's own frames, from libsndfile or ffmpeg, whichever can read it. */
#pragma once

#include "io/audio/ffmpeg.h"
#include "io/audio/libraries.h"

typedef struct gw_audio_decoder {
    int descriptor; /* this and the callbacks are set before it is opened */
    gw_cancel_fn cancel;
    void *user;

    gw_audio_info form;
    gw_error damage; /* after the last frame: what was wrong with the file, or empty */
    int64_t frames;  /* given so far */
    bool is_pipe;

    gw_sndfile_calls sf;
    SNDFILE *file; /* NULL where ffmpeg reads */
    SF_INFO header;
    int64_t file_bytes;
    gw_ffmpeg ffmpeg;
} gw_audio_decoder;

/* Close it after a failure too. That leaves the descriptor open. */
gw_status gw_audio_decoder_open(gw_audio_decoder *d, gw_error *err);
/* Interleaved. Fewer than `capacity` frames come only at the end, or with a failure. */
gw_status gw_audio_decoder_read(gw_audio_decoder *d, float *frames, size_t capacity, size_t *count, gw_error *err);
void gw_audio_decoder_close(gw_audio_decoder *d);
