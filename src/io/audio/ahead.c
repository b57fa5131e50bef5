#include "io/audio/ahead.h"

#include "base/memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

struct gw_ahead {
    gw_mono *source;
    float *ring;
    int64_t size;
    pthread_t thread;
    atomic_bool stopping;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    int64_t written, taken;
    bool ended;
};

static int is_stopping(void *user)
{
    return ((gw_ahead *)user)->stopping;
}

static void *decode(void *user)
{
    gw_ahead *a = user;
    (void)pthread_mutex_lock(&a->lock);
    while (!a->ended && !a->stopping) {
        const int64_t at = a->written % a->size, room = gw_min(a->size - (a->written - a->taken), a->size - at);
        if (room == 0) {
            (void)pthread_cond_wait(&a->changed, &a->lock);
            continue;
        }
        (void)pthread_mutex_unlock(&a->lock);
        const size_t count = gw_mono_read(a->source, a->ring + at, (size_t)room);
        (void)pthread_mutex_lock(&a->lock);
        a->written += (int64_t)count;
        a->ended = count == 0;
        (void)pthread_cond_signal(&a->changed);
    }
    (void)pthread_mutex_unlock(&a->lock);
    return NULL;
}

gw_status gw_ahead_start(gw_mono *source, size_t ring_samples, gw_ahead **out, gw_error *err)
{
    gw_ahead *a = gw_alloc(1, sizeof *a);
    float *ring = gw_alloc_aligned(ring_samples * sizeof *ring);
    if (a && ring) {
        *a = (gw_ahead){.source = source,
                        .ring = ring,
                        .size = (int64_t)ring_samples,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
        source->decoder.cancel = source->decoder.ffmpeg.cancel = is_stopping;
        source->decoder.user = source->decoder.ffmpeg.user = a;
        if (pthread_create(&a->thread, NULL, decode, a) == 0) {
            *out = a;
            return GW_OK;
        }
    }
    gw_free(ring);
    gw_free(a);
    return GW_FAIL(err, GW_NO_MEMORY, "cannot start a thread to read ahead");
}

bool gw_ahead_read(gw_ahead *a, float *samples, size_t capacity, size_t *count)
{
    enum { BILLION = 1000000000, WAIT_NANOSECONDS = 50000000 };
    struct timespec now;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    const long nanoseconds = now.tv_nsec + WAIT_NANOSECONDS;
    const struct timespec deadline = {.tv_sec = now.tv_sec + nanoseconds / BILLION, .tv_nsec = nanoseconds % BILLION};
    (void)pthread_mutex_lock(&a->lock);
    while (a->written == a->taken && !a->ended && pthread_cond_timedwait(&a->changed, &a->lock, &deadline) == 0)
        continue;
    const int64_t at = a->taken % a->size;
    const size_t ready = (size_t)gw_min(a->written - a->taken, a->size - at);
    *count = ready < capacity ? ready : capacity;
    memcpy(samples, a->ring + at, *count * sizeof *samples);
    a->taken += (int64_t)*count;
    const bool answered = *count > 0 || a->ended;
    (void)pthread_cond_signal(&a->changed);
    (void)pthread_mutex_unlock(&a->lock);
    return answered;
}

void gw_ahead_stop(gw_ahead *a)
{
    if (!a)
        return;
    (void)pthread_mutex_lock(&a->lock);
    a->stopping = true;
    (void)pthread_cond_signal(&a->changed);
    (void)pthread_mutex_unlock(&a->lock);
    (void)pthread_join(a->thread, NULL);
    gw_free(a->ring);
    gw_free(a);
}
