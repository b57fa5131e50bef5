/* Turns a hypothesis's tokens, one at a time, into the pieces of its text. */
#pragma once

#include "base/status.h"

#include <godwit/decoder.h>

typedef struct gw_listener {
    const gw_tokenizer *tokenizer; /* may be NULL */
    gw_token_fn token;
    void *user;
} gw_listener;

/* Zeroed but for its first two fields, it is ready to use. */
typedef struct gw_pieces {
    size_t input;
    int32_t *ids; /* with room for all that will be added */
    int32_t count;
    int32_t context, told; /* the ids whose text was the latest piece */
} gw_pieces;

gw_status gw_pieces_add(gw_pieces *pieces, const gw_listener *listener, int32_t id, gw_error *err);

/* Gives the listener whatever text was held back. */
gw_status gw_pieces_end(gw_pieces *pieces, const gw_listener *listener, gw_error *err);
