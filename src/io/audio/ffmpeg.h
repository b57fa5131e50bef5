/* An ffmpeg process that decodes an open file into interleaved floats. */
#pragma once

#include "base/status.h"
#include "io/audio/gaps.h"

#include <godwit/audio.h>

#include <sys/types.h>

/* A zeroed struct is closed. */
typedef struct gw_ffmpeg {
    gw_audio_info form; /* a rate and a channel count that are set before the start are imposed on the audio */
    bool overruns_wav;  /* the file is WAV, and its samples go on past the length in its header */
    gw_cancel_fn cancel;
    void *user;

    pid_t process;
    int samples, log; /* its standard output and error; -1 once at their end */
    bool started, reads_pipe;
    int64_t frames;                /* given so far */
    int64_t silence, owed_silence; /* those of them that filled gaps, and those yet to come in this gap */
    bool fills_gaps;
    gw_gaps gaps;
    double doubtful_seconds; /* of jumps that cannot be right */
    char line[256];          /* of the log, as far as it has come */
    size_t line_size;
    char complaint[256]; /* the first error in the log */
} gw_ffmpeg;

/* GW_UNSUPPORTED if there is no ffmpeg. Close it after a failure too. */
gw_status gw_ffmpeg_start(gw_ffmpeg *f, int descriptor, bool is_pipe, gw_error *err);
/* Fewer than `capacity` frames come only at the end, or with a failure. */
gw_status gw_ffmpeg_read(gw_ffmpeg *f, float *frames, size_t capacity, size_t *count, gw_error *err);
void gw_ffmpeg_close(gw_ffmpeg *f);
