/* Tokenizes a job's texts a window at a time, just ahead of the batches that need them, so that memory is bounded. */
#pragma once

#include "tasks/job.h"

typedef struct gw_texts gw_texts;

typedef struct gw_encoded {
    const int32_t *ids, *type_ids; /* type_ids is NULL where the model is not given them */
    int32_t count;
    bool truncated;
} gw_encoded;

/* A window holds about `window_tokens`. Threads start only when a window is worth sharing out. */
gw_status gw_texts_create(int threads, int64_t window_tokens, gw_texts **out, gw_error *err);
void gw_texts_destroy(gw_texts *texts);

/* Begins a job. *prompt_tokens is what pooling must leave out of each of its texts. */
gw_status gw_texts_begin(gw_texts *texts, const gw_job *job, int32_t *prompt_tokens, gw_error *err);

/* The tokens of input `index`, a text, until the next call. Indices must not decrease. */
gw_status gw_texts_get(gw_texts *texts, size_t index, gw_encoded *out, gw_error *err);

/* The same without a window, for a job whose max_tokens may be 0. There may be no tokens. */
gw_status gw_texts_encode(gw_texts *texts, size_t index, gw_encoded *out, gw_error *err);
