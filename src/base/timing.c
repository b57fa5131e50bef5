#include "base/timing.h"

#include <stdlib.h>
#include <time.h>

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

float gw_median(float *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_floats);
    return values[count / 2];
}

double gw_seconds(void)
{
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

typedef struct entry {
    gw_entrant_fn enqueue;
    void *context;
    int entrant;
} entry;

static gw_status enqueue_entry(void *context, gw_error *err)
{
    const entry *e = context;
    return e->enqueue(e->context, e->entrant, err);
}

static gw_status time_on_gpu(const gw_stream *stream, entry e, int count, int rounds, float *microseconds,
                             gw_error *err)
{
    gw_recording *recordings[GW_MOST_ENTRANTS] = {0};
    gw_status status = GW_OK;
    for (; e.entrant < count && status == GW_OK; e.entrant++)
        status = gw_stream_record(stream, enqueue_entry, &e, &recordings[e.entrant], err);
    if (status == GW_OK)
        status = gw_stream_time_in_turn(stream, recordings, count, rounds, microseconds, err);
    for (int i = 0; i < count; i++)
        gw_recording_destroy(recordings[i]);
    return status;
}

gw_status gw_time_entrants(const gw_stream *stream, gw_entrant_fn enqueue, void *context, int count, int rounds,
                           float *microseconds, gw_error *err)
{
    if (stream->device->kind == GW_CUDA)
        return time_on_gpu(stream, (entry){enqueue, context, 0}, count, rounds, microseconds, err);
    float times[GW_MOST_ENTRANTS][GW_MOST_TIMED_REPLAYS];
    for (int i = 0; i < count * rounds; i++) {
        const double started = gw_seconds();
        GW_TRY(enqueue(context, i % count, err));
        times[i % count][i / count] = (float)(1e6 * (gw_seconds() - started));
    }
    for (int i = 0; i < count; i++)
        microseconds[i] = gw_median(times[i], rounds);
    return GW_OK;
}

#if GW_WITH_CUDA

#include "base/device_cuda.h"

/* An event follows every replay. The first replay keeps the GPU busy while the host submits the next. */
static gw_status replay_in_turn(const gw_stream *stream, gw_recording *const *recordings, int count, int replays,
                                cudaEvent_t *events, gw_error *err)
{
    for (int i = 0; i <= replays; i++)
        GW_TRY(gw_cuda_check(cudaEventCreate(&events[i]), "creating an event", err));
    for (int i = 0; i <= replays; i++) {
        GW_TRY(gw_stream_replay(stream, recordings[(i + count - 1) % count], err));
        GW_TRY(gw_cuda_check(cudaEventRecord(events[i], stream->cuda), "recording an event", err));
    }
    return gw_stream_wait(stream, err);
}

static gw_status read_median(const cudaEvent_t *first, int count, int rounds, float *microseconds, gw_error *err)
{
    float milliseconds[GW_MOST_TIMED_REPLAYS];
    for (int round = 0; round < rounds; round++, first += count)
        GW_TRY(gw_cuda_check(cudaEventElapsedTime(&milliseconds[round], first[0], first[1]), "reading events", err));
    *microseconds = 1000 * gw_median(milliseconds, rounds);
    return GW_OK;
}

gw_status gw_stream_time_in_turn(const gw_stream *stream, gw_recording *const *recordings, int count, int rounds,
                                 float *microseconds, gw_error *err)
{
    cudaEvent_t events[GW_MOST_TIMED_REPLAYS + 1] = {0};
    gw_gpu_visit visit = gw_gpu_begin_visit(stream->device->index);
    gw_status status = gw_cuda_check(visit.error, "timing kernels", err);
    if (status == GW_OK)
        status = replay_in_turn(stream, recordings, count, count * rounds, events, err);
    for (int i = 0; i < count && status == GW_OK; i++)
        status = read_median(events + i, count, rounds, &microseconds[i], err);
    for (size_t i = 0; i < GW_COUNT(events) && events[i]; i++)
        (void)cudaEventDestroy(events[i]);
    gw_gpu_end_visit(&visit);
    return status;
}

#else

gw_status gw_stream_time_in_turn(const gw_stream *stream, gw_recording *const *recordings, int count, int rounds,
                                 float *microseconds, gw_error *err)
{
    (void)stream, (void)recordings, (void)count, (void)rounds;
    *microseconds = 0;
    return GW_FAIL(err, GW_UNSUPPORTED, "this build has no GPU support");
}

#endif
