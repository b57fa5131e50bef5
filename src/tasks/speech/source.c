#include "tasks/speech/source.h"

#include "audio/pauses.h"
#include "tasks/windows.h"

enum { READ_SAMPLES = 2 * GW_MEL_RATE };

/* In frames. A shorter pause is part of the speech. Some silence stays on each side, for soft onsets and endings. */
enum { LEAST_SKIP = 2 * GW_FRAMES_A_SECOND, LEAD_IN = 20, LEAD_OUT = 50 };

static gw_status read_more(gw_speech_source *source, gw_error *err)
{
    const gw_transcribe_request *request = &source->transcriber->request;
    GW_TRY(gw_transcriber_check_cancel(source->transcriber, err));
    float *room = gw_tape_room(&source->tape, READ_SAMPLES);
    if (!room)
        return GW_OUT_OF_MEMORY(err);
    size_t count = 0;
    gw_error reported = {"the recording could not be read"};
    source->opened = true;
    source->status = request->read(request->user, source->recording, room, READ_SAMPLES, &count, &reported);
    if (source->status != GW_OK)
        gw_error_set(&source->failure, "%.*s", (int)sizeof reported.reason - 1, reported.reason);
    else if (count > READ_SAMPLES)
        source->status =
            GW_FAIL(&source->failure, GW_INVALID, "`read` gave %zu samples, with room for %d", count, READ_SAMPLES);
    else
        source->status = gw_tape_accept(&source->tape, count, &source->failure);
    source->tape.ended = source->status != GW_OK || count == 0;
    return source->status == GW_CANCELLED ? GW_FAIL(err, GW_CANCELLED, "%s", source->failure.reason) : GW_OK;
}

/* A frame's samples reach into the next two. So the last frames wait for theirs, and at the end two more hold some. */
static int64_t measurable_frames(const gw_tape *tape)
{
    return gw_tape_frames(tape) + (tape->ended ? 3 : -2);
}

static gw_status measure_peak(gw_speech_source *source, float *spare, gw_error *err)
{
    const gw_transcriber *t = source->transcriber;
    while (source->tape.sample_end > 0 && source->measured < measurable_frames(&source->tape)) {
        const int64_t frames = gw_min(measurable_frames(&source->tape) - source->measured, t->window_frames);
        const float *samples = gw_tape_view(&source->tape, source->measured, frames, spare);
        GW_TRY(gw_windows_raise_peak(t->session, samples, frames, &source->peak, err));
        source->measured += frames;
    }
    return GW_OK;
}

/* OpenAI's features depend on the loudest moment of the whole recording. The look-ahead stands in for its future. */
static gw_status read_around(gw_speech_source *source, int64_t seek, float *spare, gw_error *err)
{
    const gw_transcriber *t = source->transcriber;
    const int64_t ahead =
        gw_max((int64_t)t->options.look_ahead * GW_FRAMES_A_SECOND, GW_LONG_SILENCE + GW_SILENCE_CONTEXT);
    gw_tape *tape = &source->tape;
    while (!tape->ended && gw_tape_frames(tape) < seek + t->window_frames + ahead) {
        if (measurable_frames(tape) - source->measured >= t->window_frames)
            GW_TRY(measure_peak(source, spare, err));
        tape->needed = gw_min(seek, source->measured) - GW_SILENCE_CONTEXT;
        GW_TRY(read_more(source, err));
    }
    return measure_peak(source, spare, err);
}

gw_status gw_source_find_window(gw_speech_source *source, const gw_tape *excerpt, int64_t *seek, int64_t *end,
                                float *spare, int32_t *frames, gw_error *err)
{
    const gw_transcriber *t = source->transcriber;
    const gw_tape *tape = excerpt->samples ? excerpt : &source->tape;
    *frames = 0;
    for (int64_t least_skip = LEAST_SKIP; *seek < *end; least_skip = LEAD_IN + 1) {
        if (tape != excerpt)
            GW_TRY(read_around(source, *seek, spare, err));
        if (tape->ended)
            *end = gw_min(*end, gw_tape_frames(tape));
        if (*seek >= *end)
            break;
        int64_t stop = gw_min(*seek + t->window_frames, *end);
        if (t->options.skip_silence) {
            const int64_t sound = gw_silence_end(tape, *seek, stop);
            if (sound == *end || sound - *seek >= least_skip) {
                *seek = sound == *end ? sound : sound - LEAD_IN;
                continue;
            }
            stop = gw_min(gw_long_silence_start(tape, sound, stop) + LEAD_OUT, stop);
        }
        *frames = (int32_t)(stop - *seek);
        break;
    }
    return GW_OK;
}

gw_status gw_source_drain(gw_speech_source *source, gw_error *err)
{
    source->tape.needed = INT64_MAX;
    while (!source->tape.ended)
        GW_TRY(read_more(source, err));
    return GW_OK;
}
