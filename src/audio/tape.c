#include "audio/tape.h"

#include "base/memory.h"

#include <string.h>

/* Far above any real scale, and low enough that a spectrum stays finite. */
static const float largest_sample = 1e12F;

void gw_tape_release(gw_tape *tape)
{
    gw_free(tape->samples);
    gw_free(tape->levels);
    *tape = (gw_tape){0};
}

static size_t samples_held(const gw_tape *tape)
{
    return (size_t)(tape->sample_end - tape->first * GW_MEL_HOP);
}

/* Moving waits until a third is stale, so that a sample moves only a few times. */
static void forget(gw_tape *tape)
{
    const int64_t held = gw_tape_frames(tape) - tape->first, stale = gw_min(tape->needed - tape->first, held);
    if (!tape->samples || stale <= held / 3)
        return;
    tape->first += stale;
    memmove(tape->samples, tape->samples + stale * GW_MEL_HOP, samples_held(tape) * sizeof(float));
    memmove(tape->levels, tape->levels + stale, (size_t)(held - stale) * sizeof(float));
}

float *gw_tape_room(gw_tape *tape, size_t count)
{
    forget(tape);
    const size_t samples = samples_held(tape) + count;
    if (!gw_reserve(&tape->samples, &tape->sample_capacity, samples, sizeof(float)) ||
        !gw_reserve(&tape->levels, &tape->level_capacity, samples / GW_MEL_HOP + 1, sizeof(float)))
        return NULL;
    return tape->samples + samples_held(tape);
}

/* The sums go in lanes, which the compiler may then keep in vectors. */
static float variance_of_frame(const float *samples)
{
    enum { LANES = 8 };
    float sums[LANES] = {0}, squares[LANES] = {0}, sum = 0, square = 0;
    for (int i = 0; i < GW_MEL_HOP; i += LANES)
        for (int lane = 0; lane < LANES; lane++) {
            const float centred = samples[i + lane] - samples[0];
            sums[lane] += centred;
            squares[lane] += centred * centred;
        }
    for (int lane = 0; lane < LANES; lane++) {
        sum += sums[lane];
        square += squares[lane];
    }
    return fmaxf((square - sum * sum / GW_MEL_HOP) / GW_MEL_HOP, 0);
}

gw_status gw_tape_accept(gw_tape *tape, size_t count, gw_error *err)
{
    const float *fresh = tape->samples + samples_held(tape);
    size_t sound = 0;
    while (sound < count && fabsf(fresh[sound]) <= largest_sample)
        sound++;
    int64_t frame = gw_tape_frames(tape) - tape->first;
    tape->sample_end += (int64_t)sound;
    for (; frame < gw_tape_frames(tape) - tape->first; frame++) {
        tape->levels[frame] = variance_of_frame(tape->samples + frame * GW_MEL_HOP);
        tape->loudest = fmaxf(tape->loudest, tape->levels[frame]);
    }
    if (sound < count)
        return GW_FAIL(err, GW_INVALID, "the sample at %.3f s is %g, and samples should be from -1 to 1",
                       (double)tape->sample_end / GW_MEL_RATE, (double)fresh[sound]);
    return GW_OK;
}

const float *gw_tape_view(const gw_tape *tape, int64_t first, int64_t frames, float *spare)
{
    const int64_t start = (first - tape->first) * GW_MEL_HOP - GW_MEL_MARGIN, count = gw_mel_samples(frames);
    const int64_t held = (int64_t)samples_held(tape);
    if (start >= 0 && start + count <= held)
        return tape->samples + start;
    const int64_t mirrored = gw_max(-start, 0), copied = gw_max(gw_min(start + count, held) - start - mirrored, 0);
    for (int64_t i = 0; i < mirrored; i++)
        spare[i] = mirrored - i < held ? tape->samples[mirrored - i] : 0;
    if (copied > 0)
        memcpy(spare + mirrored, tape->samples + start + mirrored, (size_t)copied * sizeof *spare);
    memset(spare + mirrored + copied, 0, (size_t)(count - mirrored - copied) * sizeof *spare);
    return spare;
}

gw_status gw_tape_excerpt(const gw_tape *tape, int64_t first, int64_t end, gw_tape *out, gw_error *err)
{
    first = gw_max(first, tape->first);
    *out = (gw_tape){.first = first, .sample_end = first * GW_MEL_HOP, .loudest = tape->loudest, .ended = true};
    const size_t count = (size_t)(gw_min(end * GW_MEL_HOP, tape->sample_end) - out->sample_end);
    float *room = gw_tape_room(out, count);
    if (!room)
        return GW_OUT_OF_MEMORY(err);
    memcpy(room, tape->samples + (first - tape->first) * GW_MEL_HOP, count * sizeof *room);
    return gw_tape_accept(out, count, err);
}
