/* How the options of generation are held, between their parser and what resolves them. */
#pragma once

#include "formats/generation.h"

typedef enum option {
    MAX_NEW_TOKENS,
    MAX_LENGTH,
    MIN_NEW_TOKENS,
    MIN_LENGTH,
    NUM_BEAMS,
    NUM_RETURN_SEQUENCES,
    LENGTH_PENALTY,
    EARLY_STOPPING,
    DO_SAMPLE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SEED,
    REPETITION_PENALTY,
    NO_REPEAT_NGRAM_SIZE,
    BAD_WORDS_IDS,
    SUPPRESS_TOKENS,
    BEGIN_SUPPRESS_TOKENS,
    FORCED_BOS_TOKEN_ID,
    FORCED_EOS_TOKEN_ID,
    EOS_TOKEN_ID,
    BOS_TOKEN_ID,
    DECODER_START_TOKEN_ID,
    IMPLEMENTED
} option;

typedef enum value_kind {
    WHOLE,
    NUMBER,
    FLAG,
    STOPPING,
    BITS,
    IDS, /* an id, or a list of them */
    WORDS,
    ABSENT,          /* not implemented */
    ABSENT_SAMPLING, /* not implemented, and of no effect without sampling */
    IRRELEVANT       /* changes no result here, whatever its value */
} value_kind;

typedef struct option_row {
    const char *name;
    value_kind kind;
    double neutral; /* what null means; for an absent option, the number that has no effect, or NaN */
    double lowest, highest;
} option_row;

/* The implemented options, then the others of transformers. */
enum { OPTIONS = IMPLEMENTED + 28 };
extern const option_row gw_option_rows[];

typedef struct option_value {
    bool given, null;
    double number; /* for an absent option, 1 if it has an effect */
    uint64_t bits;
    int32_t *ids;
    size_t id_count, id_capacity;
    char *complaint; /* about a stored value, which matters only if it is used */
} option_value;

struct gw_generation_options {
    option_value values[OPTIONS];
    const char *file;
};
