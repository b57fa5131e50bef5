/* A search for the next tokens, as it lives in a device's memory: greedy, with beams, or by sampling.
 *
 * An input owns `beams` consecutive rows. With sampling they are independent samples that share a prompt. Whatever is
 * not in gw_search_shape is read from memory at each step, so one recorded graph serves every request of a shape. */
#pragma once

#include "base/common.h"

enum {
    GW_MAX_BEAMS = 32,
    GW_MAX_EOS = 16,
    GW_MAX_LISTED = 1 << 18 /* words in all the lists of a request */
};

typedef struct gw_search_shape {
    int32_t inputs; /* a capacity; those not in use are done from the start */
    int32_t beams;
    int32_t length; /* a capacity, in tokens with the prompt; a multiple of 16 */
    int32_t vocabulary;
    bool sampling;
} gw_search_shape;

typedef enum gw_early_stopping { GW_STOP_UNLIKELY, GW_STOP_WHEN_FULL, GW_STOP_NEVER } gw_early_stopping;

/* OpenAI's Whisper bans tokens before the softmax, has rules for timestamps and one EOS, ends hypotheses by patience,
 * and does not count the EOS in their length. It has no penalties, filters or forced tokens. */
typedef enum gw_search_rules { GW_RULES_TRANSFORMERS, GW_RULES_OPENAI } gw_search_rules;

/* A range of gw_search_state.listed. */
typedef struct gw_search_list {
    int32_t first, count;
} gw_search_list;

typedef struct gw_search_options {
    float repetition_penalty, temperature, top_p;
    int32_t top_k, no_repeat_ngram_size; /* 0: off */
    int32_t early_stopping;              /* a gw_early_stopping */
    int32_t watched;                     /* the host uses the signals */
    int32_t eos_count, eos[GW_MAX_EOS];
    gw_search_list forced_bos, forced_eos, suppressed, suppressed_at_first;
    gw_search_list bad_words;   /* count + 1 indices of `listed`: where each word begins, and where the last ends */
    int32_t rules;              /* a gw_search_rules; the rest is for OpenAI's */
    int32_t first_timestamp;    /* the vocabulary's size: there are none */
    int32_t opening_timestamps; /* how many of them the first token may be */
    int32_t wanted_endings;     /* with beams: the search stops once this many hypotheses have ended */
} gw_search_options;

typedef enum gw_search_fault {
    GW_SEARCH_SOUND,
    GW_SEARCH_CANCELLED,
    GW_SEARCH_NOT_FINITE, /* a row held NaN or +inf, or nothing but -inf */
    GW_SEARCH_ALL_BANNED
} gw_search_fault;

/* Lengths count the prompt. */
typedef struct gw_search_input {
    uint64_t noise_key; /* from the seed and the input's own tokens, so that its draws are the same in any batch */
    int32_t prompt_length, min_length, max_length;
    int32_t finished; /* hypotheses in the pool */
    int32_t endings;  /* with beams, under OpenAI's rules: all that have ended */
    int32_t fault;    /* a gw_search_fault */
    float longest_divisor;
} gw_search_input;

/* A finished hypothesis: `token` after the first length - 1 tokens of what was then beam `parent`. */
typedef struct gw_search_ending {
    float score;
    int32_t length, parent, token;
} gw_search_ending;

typedef struct gw_search_counts {
    int32_t open_inputs; /* the loop goes on while this is positive */
    int32_t launched;    /* steps, with those after the end */
} gw_search_counts;

/* In mapped host memory. Each word stands alone, so none needs a fence. */
typedef struct gw_search_signals {
    int32_t cancel;   /* set by the host: the next step ends every input */
    int32_t launched; /* as in gw_search_counts */
} gw_search_signals;

/* The parts of one block of device memory, and the signals. Row r is beam r % beams of input r / beams. */
typedef struct gw_search_state {
    gw_search_shape shape;

    /* What the next decoder step reads. A done input's rows hold a valid token and position, of no meaning. */
    int32_t *tokens;    /* [rows] */
    int32_t *positions; /* [rows]: the token's, which is lengths[input] - 1 */
    int32_t *parents;   /* [rows]: the row that each one continues */
    int32_t *lengths;   /* [inputs]: with the prompt and the newest token that a row goes on from */
    int32_t *done;      /* [inputs] */
    /* [inputs, beams, length]: the beam whose cache holds each position. It is 0 in the prompt, and the row's own beam
     * at positions[row]. Valid up to there, for inputs that are not done, once the first step has run. */
    uint8_t *slots;

    gw_search_counts *counts;
    gw_search_options *options;
    gw_search_input *inputs;
    float *sums;            /* [rows]: of log-probabilities; -inf for a row that is not alive */
    int32_t *clocks;        /* [rows]: see search_timestamps.h */
    gw_search_ending *pool; /* [inputs, beams]: best first; with sampling, by beam */
    float *divisors;        /* [length]: what the length penalty makes of n tokens */
    int32_t *prompts;       /* [inputs, length] */
    int32_t *listed;        /* [GW_MAX_LISTED] */
    int32_t *trail_tokens;  /* [inputs, length, beams]: what each beam took at each position after the prompt */
    uint8_t *trail_parents; /* [inputs, length, beams]: and which beam it continued */

    volatile gw_search_signals *signals;
    volatile int32_t *streamed; /* mapped, [inputs, length]: with one beam, the generated tokens; -1 until known */
} gw_search_state;

/* One step: chooses each open input's next tokens, and updates the state. It leaves a done input as it is, so steps
 * after the end are harmless. Logits of done inputs are not used, and may be NaN. */
typedef struct gw_search_problem {
    gw_search_state state;
    const float *logits; /* [rows, vocabulary]; fastest with a stride that is a multiple of 4 */
    int64_t logits_stride;
    bool row_per_input; /* for the first step only: the logits are [inputs, vocabulary] */
    /* A cudaGraphConditionalHandle, made with a default of 1 that every launch assigns. A step clears it when no input
     * is open, which max_length bounds. Steps before the loop may be given it too. */
    bool has_loop;
    uint64_t loop;
} gw_search_problem;
