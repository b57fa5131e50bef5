/* A thread that decodes into a ring of samples, so that decoding overlaps the reader's work. */
#pragma once

#include "io/audio/mono.h"

typedef struct gw_ahead gw_ahead;

/* The thread takes over `source`, and its decoder's cancel callback, until it has ended or is stopped. */
gw_status gw_ahead_start(gw_mono *source, size_t ring_samples, gw_ahead **out, gw_error *err);
/* As gw_mono_read(); false if nothing has come after a short wait. */
bool gw_ahead_read(gw_ahead *a, float *samples, size_t capacity, size_t *count);
void gw_ahead_stop(gw_ahead *a);
