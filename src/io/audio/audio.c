/* The public calls: checks, the caller's callbacks, and the file's name in every message. */
#include <godwit/audio.h>

#include "base/memory.h"
#include "io/audio/ahead.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

struct gw_audio {
    gw_audio_desc desc;
    char *name;
    gw_audio_info info;
    gw_mono mono;
    gw_ahead *ahead; /* NULL without a thread */
    size_t warnings_given;
    bool cancelled;
};

static const gw_audio_desc defaults = {.size = sizeof(gw_audio_desc), .sample_rate = 16000, .channel = -1};

void gw_audio_desc_init(gw_audio_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &defaults, sizeof defaults);
}

static gw_status read_desc(gw_audio_desc *full, const gw_audio_desc *desc, gw_error *err)
{
    enum { HIGHEST_RATE = 768000, LONGEST_READ_AHEAD = 3600 };
    *full = defaults;
    GW_TRY(gw_desc_read(full, sizeof *full, desc, "gw_audio_desc", err));
    if (full->sample_rate < 1 || full->sample_rate > HIGHEST_RATE)
        return GW_FAIL(err, GW_INVALID, "sample_rate must be from 1 to %d, not %d", HIGHEST_RATE, full->sample_rate);
    if (full->channel < -1)
        return GW_FAIL(err, GW_INVALID, "channel counts from 0, with -1 for all, and cannot be %d", full->channel);
    if (!(full->read_ahead >= 0 && full->read_ahead <= LONGEST_READ_AHEAD))
        return GW_FAIL(err, GW_INVALID, "read_ahead must be from 0 to %d seconds, not %g", LONGEST_READ_AHEAD,
                       full->read_ahead);
    return GW_OK;
}

/* A negative descriptor asks for the file of that name. */
static gw_status start(gw_audio *audio, int descriptor, const char *name, gw_error *err)
{
    const gw_audio_desc *desc = &audio->desc;
    gw_audio_decoder *decoder = &audio->mono.decoder;
    decoder->cancel = desc->cancel;
    decoder->user = desc->user;
    decoder->descriptor = descriptor < 0 ? open(name, O_RDONLY | O_CLOEXEC) : fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
    if (decoder->descriptor < 0) {
        char buffer[128];
        const bool is_address = errno == ENOENT && strstr(name, "://");
        return GW_FAIL(err, GW_BAD_FILE, "%s",
                       is_address ? "only local files are read: download it first, or pipe it in"
                                  : strerror_r(errno, buffer, sizeof buffer));
    }
    audio->name = gw_strdup(name);
    if (!audio->name)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(gw_mono_open(&audio->mono, desc->channel, desc->sample_rate, err));
    audio->info = decoder->form;
    if (desc->read_ahead == 0 || decoder->is_pipe)
        return GW_OK;
    return gw_ahead_start(&audio->mono, (size_t)ceil(desc->read_ahead * desc->sample_rate), &audio->ahead, err);
}

static gw_status create(int descriptor, const char *name, const gw_audio_desc *desc, gw_audio **out, gw_error *err)
{
    if (out)
        *out = NULL;
    if (!name || !out)
        return GW_FAIL(err, GW_INVALID, "opening audio needs a name or an open descriptor, and a place for the result");
    if (!name[0])
        return GW_FAIL(err, GW_INVALID, "the audio file's name is empty");
    gw_audio_desc full;
    GW_TRY(read_desc(&full, desc, err));
    gw_audio *audio = gw_alloc(1, sizeof *audio);
    if (!audio)
        return GW_OUT_OF_MEMORY(err);
    audio->desc = full;
    const gw_status status = start(audio, descriptor, name, err);
    if (status == GW_OK) {
        *out = audio;
    } else {
        gw_error_prefix(err, "%s", name);
        gw_audio_close(audio);
    }
    return status;
}

gw_status gw_audio_open(const char *path, const gw_audio_desc *desc, gw_audio **out, gw_error *err)
{
    return create(-1, path, desc, out, err);
}

gw_status gw_audio_open_descriptor(int descriptor, const char *name, const gw_audio_desc *desc, gw_audio **out,
                                   gw_error *err)
{
    return create(descriptor, descriptor < 0 ? NULL : name, desc, out, err);
}

void gw_audio_close(gw_audio *audio)
{
    if (!audio)
        return;
    gw_ahead_stop(audio->ahead);
    gw_mono_close(&audio->mono);
    if (audio->mono.decoder.descriptor >= 0)
        (void)close(audio->mono.decoder.descriptor);
    gw_free(audio->name);
    gw_free(audio);
}

static void give_warnings(gw_audio *audio)
{
    while (audio->desc.warning && audio->warnings_given < audio->mono.warning_count) {
        gw_error message = audio->mono.warnings[audio->warnings_given++];
        gw_error_prefix(&message, "%s", audio->name);
        audio->desc.warning(audio->desc.user, message.reason);
    }
}

gw_status gw_audio_read(gw_audio *audio, float *samples, size_t capacity, size_t *count, gw_error *err)
{
    if (!audio || !samples || capacity == 0 || !count)
        return GW_FAIL(err, GW_INVALID, "gw_audio_read() needs the audio, room for samples, and a place for the count");
    *count = 0;
    do {
        audio->cancelled = audio->cancelled || (audio->desc.cancel && audio->desc.cancel(audio->desc.user));
        if (audio->cancelled)
            return GW_FAIL(err, GW_CANCELLED, "%s: reading was cancelled", audio->name);
    } while (audio->ahead && !gw_ahead_read(audio->ahead, samples, capacity, count));
    if (!audio->ahead)
        *count = gw_mono_read(&audio->mono, samples, capacity);
    give_warnings(audio);
    if (*count > 0 || audio->mono.status == GW_OK)
        return GW_OK;
    gw_error_set(err, "%s", audio->mono.failure.reason);
    gw_error_prefix(err, "%s", audio->name);
    return audio->mono.status;
}

void gw_audio_describe(const gw_audio *audio, gw_audio_info *info)
{
    if (audio && info)
        gw_desc_write(info, info->size, &audio->info, sizeof audio->info);
}
