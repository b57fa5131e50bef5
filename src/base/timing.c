#include "base/timing.h"

#if GW_WITH_CUDA

#include <cuda_runtime_api.h>
#include <stdlib.h>

enum { TIMED_REPLAYS = 15, EVENTS = TIMED_REPLAYS + 1 };

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* An event follows every replay. The first replay keeps the GPU busy while the host submits the next. */
static gw_status time_replays(const gw_stream *stream, const gw_recording *recording, cudaEvent_t events[EVENTS],
                              float *microseconds, gw_error *err)
{
    for (int i = 0; i < EVENTS; i++)
        GW_TRY(gw_cuda_check(cudaEventCreate(&events[i]), "creating an event", err));
    for (int i = 0; i < EVENTS; i++) {
        GW_TRY(gw_stream_replay(stream, recording, err));
        GW_TRY(gw_cuda_check(cudaEventRecord(events[i], stream->cuda), "recording an event", err));
    }
    GW_TRY(gw_stream_wait(stream, err));

    float milliseconds[TIMED_REPLAYS];
    for (int i = 0; i < TIMED_REPLAYS; i++)
        GW_TRY(gw_cuda_check(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]), "reading events", err));
    qsort(milliseconds, TIMED_REPLAYS, sizeof *milliseconds, compare_floats);
    *microseconds = 1000 * milliseconds[TIMED_REPLAYS / 2];
    return GW_OK;
}

gw_status gw_stream_time(const gw_stream *stream, const gw_recording *recording, float *microseconds, gw_error *err)
{
    cudaEvent_t events[EVENTS] = {0};
    int previous = gw_stream_enter(stream);
    gw_status status = time_replays(stream, recording, events, microseconds, err);
    for (int i = 0; i < EVENTS && events[i]; i++)
        (void)cudaEventDestroy(events[i]);
    gw_stream_leave(stream, previous);
    return status;
}

#else

gw_status gw_stream_time(const gw_stream *stream, const gw_recording *recording, float *microseconds, gw_error *err)
{
    (void)stream;
    (void)recording;
    *microseconds = 0;
    return GW_FAIL(err, GW_UNSUPPORTED, "this build has no GPU support");
}

#endif
