/* The options of generation, under the names of transformers' GenerationConfig, and its results.
 *
 *     gw_generation_options *options = NULL;
 *     if (gw_generation_options_create(&options, &err) || gw_generation_options_set(options, "num_beams", "4", &err) ||
 *         gw_generation_options_set(options, "bad_words_ids", "[[13], [40, 41]]", &err))
 *         puts(err.reason); */
#ifndef GODWIT_GENERATE_H
#define GODWIT_GENERATE_H

#include <godwit/status.h>

#include <stddef.h>
#include <stdint.h>

/* An option that was never set keeps the value in the model's folder, or else transformers' default. */
typedef struct gw_generation_options gw_generation_options;

GW_API gw_status gw_generation_options_create(gw_generation_options **out, gw_error *err);
GW_API void gw_generation_options_destroy(gw_generation_options *options);

/* `value` is JSON, as in generation_config.json; the word never needs no quotes. "null" turns off what the folder sets.
 * An unknown name or a wrong value is GW_INVALID. An option of transformers that is not implemented is GW_UNSUPPORTED,
 * unless the value gives it no effect. After a failure the options are as they were. */
GW_API gw_status gw_generation_options_set(gw_generation_options *options, const char *name, const char *value,
                                           gw_error *err);

/* The names of the implemented options; NULL past the last. */
GW_API const char *gw_generation_option_name(int32_t index);

typedef enum gw_finish_reason {
    GW_FINISH_EOS = 0,        /* the last token is an end-of-sequence token */
    GW_FINISH_LENGTH = 1,     /* max_new_tokens or max_length was reached */
    GW_FINISH_MODEL_LIMIT = 2 /* the model has no more positions */
} gw_finish_reason;

typedef struct gw_hypothesis {
    size_t size;      /* set it to sizeof(gw_hypothesis) before the call */
    const char *text; /* of the ids, less special tokens: valid UTF-8 with a closing NUL; NULL without a tokenizer */
    size_t text_size;
    const int32_t *ids; /* the generated tokens, with the closing EOS */
    int32_t id_count;
    int32_t finish_reason; /* a gw_finish_reason */
    double score;          /* as transformers' sequences_scores */
} gw_hypothesis;

#endif
