/* Hands a command its inputs in order, a bounded chunk at a time, and flushes the output after each. */
#pragma once

#include "options.h"
#include "output.h"

#include <godwit/encoder.h>

typedef struct stream stream;

/* `request` has the chunk's inputs, the flags that belong in it and a progress callback; `first` is the index of its
 * first input. */
typedef gw_status (*chunk_fn)(void *user, const gw_request *request, int64_t first, gw_error *err);

/* Comes before the model is loaded, so that a wrong file name costs no download. Close it after a failure too. */
gw_status stream_open(const options *opts, output *out, stream **opened, gw_error *err);
gw_status stream_run(stream *s, chunk_fn consume, void *user, gw_error *err);
void stream_close(stream *s);
