/* A made-up model, and a search over it that shares no rule with the kernels: one input, whole histories, doubles. */
#pragma once

#include "ops/searcher.h"

enum { LONGEST = 1200 };

typedef struct sequence {
    int32_t ids[LONGEST], length;
    double score, sum; /* the sum only under OpenAI's rules */
} sequence;

/* Its logits depend on the whole history. A few low ids, the EOS ids among them, are the likely ones. */
void model_logits(const sequence *history, int32_t vocabulary, float *logits);

typedef struct expectation {
    sequence hypotheses[GW_MAX_BEAMS]; /* with the prompt; best first */
    int32_t count, steps;
    double margin; /* the closest call on the way */
} expectation;

void reference_search(const gw_search_settings *settings, const sequence *prompt, int32_t vocabulary,
                      uint64_t noise_key, expectation *out);
