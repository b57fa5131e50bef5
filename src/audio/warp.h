/* When each token is spoken, from cross-attention, by dynamic time warping. */
#pragma once

#include "base/status.h"

typedef struct gw_attention_scores {
    float *scores; /* [heads, tokens, stride], before softmax; they are overwritten */
    int32_t heads, tokens, stride;
    int32_t positions; /* of each row, those that hold audio */
} gw_attention_scores;

/* starts[i] is the position at which token first + i begins. They ascend from 0. */
gw_status gw_warp_tokens(const gw_attention_scores *attention, int32_t first, int32_t count, int32_t *starts,
                         gw_error *err);
