/* The way back: from the texts of tokens to one text. */
#pragma once

#include "text/pattern.h"

typedef struct gw_decoder {
    struct gw_decoder_step *steps[GW_MAX_STEPS];
    size_t count;
    bool joins_with_spaces; /* there is no decoder */
    bool cleans_spaces;     /* transformers' clean_up_tokenization_spaces */
    gw_arena arena;
} gw_decoder;

gw_status gw_decoder_read(const json_object *json, gw_decoder *out, gw_error *err);
void gw_decoder_release(gw_decoder *decoder);

/* Rewrites the tokens; their bytes, taken together, are then the text. */
gw_status gw_decoder_apply(const gw_decoder *decoder, gw_strings *tokens, gw_error *err);
