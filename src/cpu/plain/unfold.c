#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

enum { CHUNK = 128 };

static void load_frame(const gw_unfold_problem *unfold, int64_t window, int64_t frame, int64_t channel, int64_t count,
                       float *values)
{
    if (frame < 0 || frame >= unfold->frames)
        gw_row_fill(values, 0, count);
    else if (!unfold->channels_first)
        gw_row_load(values, unfold->x, window * unfold->frames + frame, channel, count);
    else
        for (int64_t i = 0; i < count; i++)
            gw_row_load(values + i, unfold->x, window * unfold->channels + channel + i, frame, 1);
}

static void unfold_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_unfold_problem *unfold = &call->problem.unfold;
    const int64_t window = row * unfold->step / unfold->frames, centre = row * unfold->step % unfold->frames;
    float frame[CHUNK], taps[CHUNK * GW_TAPS];
    for (int64_t channel = 0; channel < unfold->channels; channel += CHUNK) {
        const int64_t count = gw_min(CHUNK, unfold->channels - channel);
        for (int tap = 0; tap < GW_TAPS; tap++) {
            load_frame(unfold, window, centre + tap - GW_TAPS / 2, channel, count, frame);
            for (int64_t i = 0; i < count; i++)
                taps[i * GW_TAPS + tap] = frame[i];
        }
        gw_row_store(unfold->y, row, channel * GW_TAPS, taps, count * GW_TAPS);
    }
}

gw_status gw_unfold_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_unfold_problem *unfold = &call->problem.unfold;
    const int64_t rows = unfold->windows * unfold->frames / unfold->step;
    gw_run_items(stream, call, (gw_items){unfold_row, rows, GW_TAPS * unfold->channels, 0});
    return GW_OK;
}
