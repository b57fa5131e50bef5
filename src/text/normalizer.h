/* The first stage: rewrites a text before it is cut into words. */
#pragma once

#include "text/pattern.h"

/* A zeroed one changes nothing. */
typedef struct gw_normalizer {
    struct gw_normalizer_step *steps[GW_MAX_STEPS];
    size_t count;
    gw_arena arena;
} gw_normalizer;

typedef struct gw_normalizer_scratch {
    gw_bytes texts[2], marks;
    gw_matcher *matcher;
} gw_normalizer_scratch;

gw_status gw_normalizer_read(const json_object *json, gw_normalizer *out, gw_error *err);
void gw_normalizer_release(gw_normalizer *normalizer);
void gw_normalizer_scratch_release(gw_normalizer_scratch *scratch);

/* Leaves *text as it is, or points it into the scratch. */
gw_status gw_normalize(const gw_normalizer *normalizer, gw_span *text, gw_normalizer_scratch *scratch, gw_error *err);

/* Whether a text cut between a visible ASCII character and a space can be normalised in parts, and keeps both. */
bool gw_normalizer_allows_cuts(const gw_normalizer *normalizer);
