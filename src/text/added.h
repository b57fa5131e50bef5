/* Added tokens: strings that are found in a text before it is cut into words, either before or after normalising. */
#pragma once

#include "text/normalizer.h"
#include "text/subwords.h"

typedef struct gw_added_token {
    gw_span content;
    int32_t id;
    bool single_word, lstrip, rstrip, normalized, special;
} gw_added_token;

typedef struct gw_added_list {
    gw_added_token *items;
    size_t count, capacity;
} gw_added_list;

/* Reads a token written as an object or as a plain string, and points into the tree. `special` is the default. */
gw_status gw_added_token_read(json_object *json, bool special, gw_added_token *out, gw_error *err);
gw_status gw_added_list_add(gw_added_list *list, gw_added_token token, gw_error *err);
/* Appends tokenizer.json's "added_tokens". */
gw_status gw_added_list_read(const json_object *document, gw_added_list *list, gw_error *err);

typedef struct gw_added_matcher {
    gw_vocab patterns; /* to places in `tokens` */
    bool starts[256];
} gw_added_matcher;

typedef struct gw_added {
    gw_added_token *tokens;
    size_t count;
    gw_vocab contents; /* to places in `tokens` */
    gw_vocab ids;      /* from what each matches, which is also what it decodes to */
    gw_added_matcher raw, normalized;
    bool split_special; /* special tokens are ordinary text */
} gw_added;

/* Ids are the model's, or else follow them in the order of the list, whatever the files say. Of two tokens with one
 * content, the first gives the id and the last the flags. */
gw_status gw_added_build(const gw_added_list *list, const gw_subwords *model, const gw_normalizer *normalizer,
                         gw_added *out, gw_error *err);
void gw_added_release(gw_added *added);

/* NULL where no added token has this content. */
const gw_added_token *gw_added_find(const gw_added *added, gw_span content);

/* A walk over the tokens in a text. Start from a zeroed one. */
typedef struct gw_added_walk {
    gw_span before; /* the ordinary text before the latest token */
    size_t searched, done;
} gw_added_walk;

/* The next token's id; or GW_NO_ID, with the rest of the text in `before`. */
int32_t gw_added_next(const gw_added *added, const gw_added_matcher *matcher, gw_span text, gw_added_walk *walk);

/* Whether no token can reach across a cut between a visible character and a space. */
bool gw_added_allows_cuts(const gw_added *added);
