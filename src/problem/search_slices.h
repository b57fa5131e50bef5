/* How the GPU's search kernels divide a row of logits, and what they leave each other in the workspace. */
#pragma once

#include "problem/search_scores.h"

enum { GW_SLICES = 32 }; /* of a row: one for each lane of the warp that merges them */

typedef struct gw_slice_softmax {
    float highest, total; /* the total is of e^(logit - highest) */
} gw_slice_softmax;

/* A token and its logit or score, as one number that is larger for the better one: gw_ordered() above, and the token's
 * complement below. With 0 above, it is none. */
typedef unsigned long long gw_ranked_token;

typedef struct gw_search_workspace {
    gw_slice_softmax *softmax; /* [rows, 2, GW_SLICES]: all tokens; under OpenAI's rules, text and then timestamps */
    gw_ranked_token *best;     /* [rows, 2, depth, GW_SLICES]: unmarked tokens, then marked; by logit, best first */
    float *scores;             /* with sampling: [rows, scores_stride] */
    int32_t *drawn;            /* with sampling: [rows], -1 if every token is banned */
    int32_t depth, scores_stride;
    size_t bytes;
} gw_search_workspace;

GW_INLINE gw_search_workspace gw_search_workspace_at(void *base, gw_search_shape shape)
{
    const size_t rows = (size_t)shape.inputs * (size_t)shape.beams;
    gw_search_workspace parts;
    parts.depth = shape.sampling ? 0 : shape.beams + GW_MAX_EOS;
    parts.scores_stride = shape.sampling ? (int32_t)gw_round_up(shape.vocabulary, 8) : 0;
    const size_t best = rows * 2 * GW_SLICES * sizeof(gw_slice_softmax);
    const size_t scores = best + rows * 2 * (size_t)parts.depth * GW_SLICES * sizeof(gw_ranked_token);
    const size_t drawn = scores + rows * (size_t)parts.scores_stride * sizeof(float);
    parts.softmax = (gw_slice_softmax *)base;
    parts.best = (gw_ranked_token *)((uintptr_t)base + best);
    parts.scores = (float *)((uintptr_t)base + scores);
    parts.drawn = (int32_t *)((uintptr_t)base + drawn);
    parts.bytes = drawn + rows * sizeof(int32_t);
    return parts;
}
