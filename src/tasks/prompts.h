/* A generating job's inputs: tokenized and checked before any of them runs, then packed a batch at a time. */
#pragma once

#include "tasks/session.h"

typedef struct gw_prompts {
    gw_arena memory;
    const gw_search_settings *settings;
    const gw_architecture *model;
    size_t count;
    gw_search_prompt *inputs;
    int32_t *max_lengths;
    int64_t truncated;
    int32_t start_token;
} gw_prompts;

/* Release the result even after a failure. The settings must outlive it. */
gw_status gw_prompts_read(gw_batcher *batcher, const gw_job *job, const gw_search_settings *settings, gw_prompts *out,
                          gw_error *err);
void gw_prompts_release(gw_prompts *prompts);

/* How many inputs from `first` on run together. */
int32_t gw_prompts_batch_size(const gw_prompts *prompts, size_t first, int64_t max_batch_tokens);

/* Packs the sources into `batch`, and into its decoder each prompt less its last `held_back` tokens. */
gw_status gw_prompts_pack(const gw_search_prompt *inputs, int32_t count, int32_t held_back, gw_arena *memory,
                          gw_batch *batch, gw_error *err);
