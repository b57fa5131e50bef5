/* Text to ids and back, as Hugging Face `tokenizers` does it, from a tokenizer.json. */
#ifndef GODWIT_TOKENIZER_H
#define GODWIT_TOKENIZER_H

#include <godwit/status.h>

#include <stddef.h>
#include <stdint.h>

/* Immutable, so threads may share it. */
typedef struct gw_tokenizer gw_tokenizer;

/* The result of an encoding, and the scratch memory behind it. Reuse one from call to call, one a thread. */
typedef struct gw_tokens gw_tokens;

/* `path` is a tokenizer.json or the folder that holds one. An unknown component is refused by name. */
GW_API gw_status gw_tokenizer_open(const char *path, gw_tokenizer **out, gw_error *err);
GW_API void gw_tokenizer_close(gw_tokenizer *tokenizer);

GW_API gw_status gw_tokens_create(gw_tokens **out, gw_error *err);
GW_API void gw_tokens_destroy(gw_tokens *tokens);

/* These describe the latest encoding; the arrays last until the next one. */
GW_API size_t gw_tokens_count(const gw_tokens *tokens);
GW_API const int32_t *gw_tokens_ids(const gw_tokens *tokens);
GW_API const int32_t *gw_tokens_type_ids(const gw_tokens *tokens);
GW_API int gw_tokens_truncated(const gw_tokens *tokens);

typedef struct gw_encode_desc {
    size_t size;
    const char *text; /* UTF-8; may hold NUL bytes */
    size_t text_size;
    const char *pair; /* the second text of a pair; default: NULL, none */
    size_t pair_size;
    int64_t max_tokens;     /* special tokens included; the longer text is cut first; default: 0, no limit */
    int32_t special_tokens; /* apply the tokenizer's template; default: 1 */
    int32_t lowercase;      /* lower the case of all but special tokens first; default: 0 */
} gw_encode_desc;

GW_API void gw_encode_desc_init(gw_encode_desc *desc, size_t size);

/* Invalid UTF-8 is GW_INVALID. The file's own truncation and padding settings are not applied. */
GW_API gw_status gw_tokenizer_encode(const gw_tokenizer *tokenizer, const gw_encode_desc *desc, gw_tokens *out,
                                     gw_error *err);

/* *text is valid UTF-8 with a closing NUL that *text_size leaves out; release it with gw_text_free(). */
GW_API gw_status gw_tokenizer_decode(const gw_tokenizer *tokenizer, const int32_t *ids, size_t count,
                                     int skip_special_tokens, char **text, size_t *text_size, gw_error *err);
GW_API void gw_text_free(char *text);

#endif
