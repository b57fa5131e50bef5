/* Packs a job's inputs, in order, into batches with a bounded number of tokens. */
#pragma once

#include "plan/runner.h"
#include "tasks/texts.h"

enum { GW_MAX_BATCH_SEQUENCES = 1024 };

/* Zeroed but for max_tokens, it is ready to use. */
typedef struct gw_batcher {
    int64_t max_tokens;
    gw_texts *texts; /* made for the first job that has texts */
    int32_t offsets[GW_MAX_BATCH_SEQUENCES + 1];
    int32_t *indices[GW_INDICES];
    size_t capacities[GW_INDICES];

    const gw_job *job;
    size_t next_input;
    int32_t prompt_tokens;
} gw_batcher;

typedef struct gw_packed {
    gw_batch batch; /* no sequences: the job is done */
    size_t first_input;
    int32_t tokens, truncated_inputs;
} gw_packed;

gw_status gw_batcher_begin(gw_batcher *batcher, const gw_job *job, gw_error *err);

/* The batch's arrays last until the next call. */
gw_status gw_batcher_next(gw_batcher *batcher, gw_packed *out, gw_error *err);
void gw_batcher_release(gw_batcher *batcher);
