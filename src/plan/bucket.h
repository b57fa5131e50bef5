/* The sizes for which plans are built, and the block of integers that carries a batch to one. */
#pragma once

#include "plan/runner.h"

enum { GW_MAX_BATCH_TOKENS = 1 << 28 };

typedef struct gw_bucket {
    gw_output output;
    int32_t sequences, tokens; /* capacities */
} gw_bucket;

/* Fails unless there are from 1 to `tokens` sequences, and at most GW_MAX_BATCH_TOKENS tokens. */
gw_status gw_bucket_for(gw_output output, int64_t sequences, int64_t tokens, gw_bucket *out, gw_error *err);

/* The first words of an input block. */
enum { GW_WORD_TOKENS = 0, GW_WORD_SEQUENCES = 1, GW_WORD_PROMPT_TOKENS = 2, GW_WORD_OFFSETS = 4 };

/* Where each index array starts, or 0 for one that no step reads. All are multiples of 4 words, as is the total. */
typedef struct gw_input_layout {
    int64_t indices[GW_INDICES];
    int64_t words;
} gw_input_layout;

gw_input_layout gw_input_layout_for(gw_bucket bucket, const bool used[GW_INDICES]);

void gw_input_write(int32_t *block, const gw_input_layout *layout, gw_bucket bucket, const gw_batch *batch);
