/* The limits on what the library is given, all far above real use. docs/limits.md has them for users.
 * Those of a search's beams and lists size its kernels, and are in problem/search.h. */
#pragma once

enum {
    GW_MAX_CONFIG_BYTES = 64 << 20,
    GW_MAX_TOKENIZER_BYTES = 512 << 20,
    GW_MAX_TACTIC_BYTES = 256 << 20,

    /* json-c spends about 100 bytes on a value and 900 on an object, so a file's size is no bound on its tree. */
    GW_MAX_JSON_DEPTH = 64,
    GW_MAX_JSON_VALUES = 1 << 21,
    GW_MAX_JSON_OBJECTS = 1 << 18,

    /* A checkpoint, with all its shards. */
    GW_MAX_HEADER_BYTES = 100000000,
    GW_MAX_SHARDS = 1024,
    GW_MAX_TENSORS = 1 << 17,
    GW_MAX_RANK = 8,

    /* A model. */
    GW_MAX_LAYERS = 1024,
    GW_MAX_HEADS = 1024,
    GW_MAX_WIDTH = 1 << 20,
    GW_MAX_POSITIONS = 1 << 20,
    GW_MAX_TABLE_ROWS = 1 << 28,
    GW_MAX_LABELS = 1 << 20,
    GW_MAX_MODULES = 32,
    GW_MAX_RELATIVE_BIASES = 1 << 20, /* T5's heads times its distances, which the size of no file bounds */
    GW_MAX_MEL_BINS = 1024,
    GW_MAX_SPEECH_POSITIONS = 1 << 15,

    /* A tokenizer. */
    GW_MAX_VOCABULARY = 1 << 22,
    GW_MAX_MERGES = 1 << 22,
    GW_MAX_TOKEN_BYTES = 4096, /* also of any other string in a component */
    GW_MAX_AFFIX_BYTES = 32,
    GW_MAX_STEPS = 32, /* in a Sequence */
    GW_MAX_TEMPLATE_ITEMS = 64,

    /* A text. */
    GW_MAX_TEXT_BYTES = 1 << 30,
    GW_MAX_TEXT_GROWTH = 64,         /* in a normaliser or a decoder; NFKC's worst is 11 times */
    GW_MAX_REGEX_STEPS_A_BYTE = 256, /* and one more for each byte of the expression */

    /* A recording. */
    GW_MAX_CHANNELS = 1024,
    GW_MIN_SAMPLE_RATE = 1000, /* below it, a small file becomes days of samples */
    GW_MAX_SAMPLE_RATE = 10000000,
    GW_MAX_FILLED_SECONDS = 24 * 3600, /* a track's gap is filled with silence only if it ends by then */

    /* A request. */
    GW_MAX_THREADS = 1024,
    GW_MAX_SESSION_BATCH_TOKENS = 1 << 24,
    GW_MAX_SEARCH_ROWS = 1 << 24,
    GW_MAX_SEARCH_LENGTH = 1 << 24,
    GW_MAX_SEARCH_VOCABULARY = 1 << 24,
};
