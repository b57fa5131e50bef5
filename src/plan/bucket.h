/* The sizes for which plans are built, and the block of integers that carries a batch to one. */
#pragma once

#include "plan/runner.h"

enum { GW_MAX_BATCH_TOKENS = 1 << 28 };

typedef struct gw_bucket {
    gw_output output;
    int32_t sequences, tokens; /* capacities */
    int32_t decoder_tokens;    /* that run packed; may be 0 */
    gw_search_shape search;    /* no beams: there is no search */
    int32_t steps;             /* of the search, for which the cache has room */

    /* For a graph that takes speech. */
    bool encodes;               /* the run fills `sequences` places, and has no output */
    int32_t first_place;        /* of them */
    int32_t chosen_rows;        /* a capacity */
    bool weighs, keeps_queries; /* as its gw_readout asks */
} gw_bucket;

bool gw_same_bucket(gw_bucket a, gw_bucket b);

/* Fails unless there are from 1 to `tokens` sequences, and at most GW_MAX_BATCH_TOKENS tokens. */
gw_status gw_bucket_for(gw_output output, int64_t sequences, int64_t tokens, gw_bucket *out, gw_error *err);

/* For GW_NEXT_TOKEN_LOGITS. Either count of tokens may be 0. */
gw_status gw_decoder_bucket_for(int64_t sequences, int64_t tokens, int64_t decoder_tokens, gw_bucket *out,
                                gw_error *err);

gw_bucket gw_encoder_bucket_for(int32_t first_place, int32_t windows, int32_t tokens_each);
void gw_bucket_add_readout(gw_bucket *bucket, const gw_readout *readout);

/* Adds a search of this many beams, vocabulary and length, or a little more length, to a decoder's bucket. */
void gw_bucket_add_search(gw_bucket *bucket, gw_search_shape least, int32_t steps);

/* The bucket as its decoder's tokens see it. */
static inline gw_bucket gw_decoder_side(gw_bucket bucket)
{
    bucket.tokens = bucket.decoder_tokens;
    return bucket;
}

/* The first words of an input block. A decoder's tokens have a block of their own, which follows the encoder's. */
enum { GW_WORD_TOKENS = 0, GW_WORD_SEQUENCES = 1, GW_WORD_PROMPT_TOKENS = 2, GW_WORD_BEAMS = 3, GW_WORD_OFFSETS = 4 };

/* Where each index array starts, or 0 for one that no step reads. All are multiples of 4 words, as is the total. */
typedef struct gw_input_layout {
    int64_t indices[GW_INDICES];
    int64_t words;
} gw_input_layout;

gw_input_layout gw_input_layout_for(gw_bucket bucket, const bool used[GW_INDICES]);

void gw_input_write(int32_t *block, const gw_input_layout *layout, gw_bucket bucket, const gw_batch *batch);

/* A readout's block follows the decoder's. Its first word is the vocabulary, and these say where its arrays start. */
typedef struct gw_readout_layout {
    int64_t places, starts; /* for each sequence: its window's place, and the first of that place's keys */
    int64_t rows, targets;  /* for each chosen row */
    int64_t words;
} gw_readout_layout;

gw_readout_layout gw_readout_layout_for(gw_bucket bucket);

void gw_readout_write(int32_t *block, gw_bucket bucket, const gw_batch *batch, int32_t window_tokens);
