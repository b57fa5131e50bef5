/* Transcription of samples in memory, with its results kept. */
#include "tasks/speech/segment_list.h"

#include <string.h>

struct gw_transcript {
    gw_segment_list segments;
    gw_recording_summary summary;
    const char **warnings;
    size_t warning_count, warning_capacity;
};

typedef struct collector {
    const float *samples;
    size_t count, given;
    gw_transcript *transcript;
    bool lacks_memory;
} collector;

static gw_status read_samples(void *user, size_t recording, float *samples, size_t capacity, size_t *count,
                              gw_error *err)
{
    collector *c = user;
    (void)recording;
    if (c->lacks_memory)
        return GW_OUT_OF_MEMORY(err);
    *count = c->count - c->given < capacity ? c->count - c->given : capacity;
    if (*count > 0)
        memcpy(samples, c->samples + c->given, *count * sizeof *samples);
    c->given += *count;
    return GW_OK;
}

static const char *keep_text(collector *c, const char *text)
{
    const char *copy = text ? gw_arena_copy(&c->transcript->segments.memory, text, strlen(text)) : NULL;
    c->lacks_memory |= text && !copy;
    return copy;
}

static void keep_segment(void *user, const gw_segment *segment)
{
    collector *c = user;
    c->lacks_memory |= gw_segment_list_add(&c->transcript->segments, segment, NULL) != GW_OK;
}

static void keep_summary(void *user, const gw_recording_summary *summary)
{
    collector *c = user;
    c->transcript->summary = *summary;
    c->transcript->summary.language = keep_text(c, summary->language);
}

static void keep_warning(void *user, const char *message)
{
    collector *c = user;
    gw_transcript *t = c->transcript;
    if (gw_reserve((void *)&t->warnings, &t->warning_capacity, t->warning_count + 1, sizeof *t->warnings))
        t->warnings[t->warning_count++] = keep_text(c, message);
    else
        c->lacks_memory = true;
}

gw_status gw_transcribe_samples(gw_session *session, const float *samples, size_t count,
                                const gw_transcribe_options *options, gw_transcript **out, gw_error *err)
{
    if (out)
        *out = NULL;
    if (!out || (count > 0 && !samples))
        return GW_FAIL(err, GW_INVALID, "gw_transcribe_samples() needs samples, and a place for the transcript");
    collector c = {.samples = samples, .count = count, .transcript = gw_alloc(1, sizeof *c.transcript)};
    if (!c.transcript)
        return GW_OUT_OF_MEMORY(err);
    const gw_transcribe_request request = {.size = sizeof request,
                                           .count = 1,
                                           .read = read_samples,
                                           .segment = keep_segment,
                                           .finished = keep_summary,
                                           .warning = keep_warning,
                                           .user = &c};
    gw_status status = gw_transcribe(session, &request, options, err);
    if (c.lacks_memory)
        status = GW_OUT_OF_MEMORY(err);
    if (status == GW_OK)
        *out = c.transcript;
    else
        gw_transcript_destroy(c.transcript);
    return status;
}

void gw_transcript_destroy(gw_transcript *transcript)
{
    if (!transcript)
        return;
    gw_segment_list_release(&transcript->segments);
    gw_free((void *)transcript->warnings);
    gw_free(transcript);
}

const gw_recording_summary *gw_transcript_summary(const gw_transcript *transcript)
{
    return transcript ? &transcript->summary : NULL;
}

const gw_segment *gw_transcript_segment(const gw_transcript *transcript, size_t index)
{
    return transcript && index < transcript->segments.count ? &transcript->segments.items[index] : NULL;
}

const char *gw_transcript_warning(const gw_transcript *transcript, size_t index)
{
    return transcript && index < transcript->warning_count ? transcript->warnings[index] : NULL;
}
