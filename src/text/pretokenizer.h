/* The second stage: cuts a text into words. Each step hands its pieces straight to the next, so no list is kept. */
#pragma once

#include "text/pattern.h"

/* With a zeroed one, the whole text is one word. */
typedef struct gw_pretokenizer {
    struct gw_pretokenizer_step *steps[GW_MAX_STEPS];
    size_t count;
    gw_arena arena;
} gw_pretokenizer;

typedef struct gw_pretokenizer_scratch {
    gw_bytes rewritten[GW_MAX_STEPS], prefixed;
    gw_matcher *matcher;
} gw_pretokenizer_scratch;

/* Takes words, which are never empty. Any status but GW_OK ends the walk and is passed on. */
typedef struct gw_word_sink {
    gw_status (*take)(void *context, gw_span word);
    void *context;
} gw_word_sink;

gw_status gw_pretokenizer_read(const json_object *json, gw_pretokenizer *out, gw_error *err);
void gw_pretokenizer_release(gw_pretokenizer *pretokenizer);
void gw_pretokenizer_scratch_release(gw_pretokenizer_scratch *scratch);

/* `opens_input` says that nothing came before this text. */
gw_status gw_pretokenize(const gw_pretokenizer *pretokenizer, gw_span text, bool opens_input,
                         gw_pretokenizer_scratch *scratch, gw_word_sink sink, gw_error *err);

/* Whether a text cut between a visible character and a space gives the same words in parts. */
bool gw_pretokenizer_allows_cuts(const gw_pretokenizer *pretokenizer);
