/* Audio files of any rate, depth and channel count, as a stream of mono floats. Part of libgodwit-io.
 *
 *     gw_audio *audio = NULL;
 *     float samples[16000];
 *     size_t count;
 *     gw_status status = gw_audio_open("talk.mp3", NULL, &audio, &err);
 *     while (status == GW_OK && (status = gw_audio_read(audio, samples, 16000, &count, &err)) == GW_OK && count > 0)
 *         ... use them ...
 *     gw_audio_close(audio);
 *
 * libsndfile reads WAV, FLAC, Ogg, MP3, AIFF and more. Other containers, and pipes, go to an `ffmpeg` on PATH, which is
 * started without a shell and given neither the file's name nor the network. One thread at a time may use a gw_audio.
 */
#ifndef GODWIT_AUDIO_H
#define GODWIT_AUDIO_H

#include <godwit/status.h>
#include <godwit/types.h>

#include <stddef.h>
#include <stdint.h>

typedef struct gw_audio gw_audio;

typedef struct gw_audio_desc {
    size_t size;
    int32_t sample_rate;   /* of the samples that are given; default: 16000 */
    int32_t channel;       /* from 0; default: -1, their mean, or the loudest wherever they cancel each other */
    double read_ahead;     /* seconds that a thread decodes in advance, unless it is a pipe; default: 0, no thread */
    gw_cancel_fn cancel;   /* asked during every call, also while it waits for ffmpeg */
    gw_warning_fn warning; /* told of damage, cancelling channels and samples far beyond 1, by gw_audio_read() */
    void *user;
} gw_audio_desc;

GW_API void gw_audio_desc_init(gw_audio_desc *desc, size_t size);

/* The callbacks are retained, and desc may be NULL. Reasons and warnings begin with the path. On failure *out is NULL.
 */
GW_API gw_status gw_audio_open(const char *path, const gw_audio_desc *desc, gw_audio **out, gw_error *err);
/* The same for an open file or pipe, such as 0 for standard input. It stays yours to close. `name` is for messages. */
GW_API gw_status gw_audio_open_descriptor(int descriptor, const char *name, const gw_audio_desc *desc, gw_audio **out,
                                          gw_error *err);
GW_API void gw_audio_close(gw_audio *audio);

/* Writes the next samples and their count, which is 0 only at the end. A failure comes after all the samples before it,
 * and every later call repeats it. */
GW_API gw_status gw_audio_read(gw_audio *audio, float *samples, size_t capacity, size_t *count, gw_error *err);

/* What the file's header says. */
typedef struct gw_audio_info {
    size_t size;     /* set it to sizeof(gw_audio_info) before the call */
    double duration; /* in seconds; an estimate for some formats, and negative where it is unknown */
    int32_t sample_rate;
    int32_t channels;
} gw_audio_info;

GW_API void gw_audio_describe(const gw_audio *audio, gw_audio_info *info);

#endif
