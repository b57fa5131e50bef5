/* Times work, on a GPU by the GPU's own clock. */
#pragma once

#include "base/device.h"

GW_BEGIN_C

enum { GW_MOST_TIMED_REPLAYS = 128, GW_MOST_ENTRANTS = 16 };

/* Each recording's median time. They take turns, back to back, after one replay that is not timed; `count` times
 * `rounds` is at most GW_MOST_TIMED_REPLAYS. Returns when all have finished. */
gw_status gw_stream_time_in_turn(const gw_stream *stream, gw_recording *const *recordings, int count, int rounds,
                                 float *microseconds, gw_error *err);

/* The median time of what `enqueue` launches for each entrant, on either kind of device. They take turns. */
typedef gw_status (*gw_entrant_fn)(void *context, int entrant, gw_error *err);
gw_status gw_time_entrants(const gw_stream *stream, gw_entrant_fn enqueue, void *context, int count, int rounds,
                           float *microseconds, gw_error *err);

/* Sorts the values. */
float gw_median(float *values, int count);

/* On the host's monotonic clock. */
double gw_seconds(void);

GW_END_C
