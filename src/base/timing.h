/* Times work on a GPU by the GPU's own clock. */
#pragma once

#include "base/device.h"

GW_BEGIN_C

/* The median time of several replays, run back to back after one that is not timed. Returns when all have finished. */
gw_status gw_stream_time(const gw_stream *stream, const gw_recording *recording, float *microseconds, gw_error *err);

GW_END_C
