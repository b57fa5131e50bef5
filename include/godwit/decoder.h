/* What generating models compute: continuations, and the logits of the next token.
 *
 *     gw_generated *generated = NULL;
 *     gw_hypothesis best = {.size = sizeof best};
 *     if (gw_generate(session, &request, options, NULL, &generated, &err) == GW_OK &&
 *         gw_generated_get(generated, 0, 0, &best))
 *         puts(best.text);
 *     gw_generated_destroy(generated);
 *
 * After any failure the session still works. */
#ifndef GODWIT_DECODER_H
#define GODWIT_DECODER_H

#include <godwit/encoder.h>
#include <godwit/generate.h>

/* The hypotheses of every input of one call. */
typedef struct gw_generated gw_generated;

/* Receives each token of an input's first hypothesis, with the request's `user`: as it is chosen if there is one beam,
 * and otherwise when the search has ended. Inputs that run together take turns. `text` is what the token adds to the
 * hypothesis's text. It is valid UTF-8, so it is empty while a character is incomplete; an id of -1 brings what is
 * left at the end. Without a tokenizer it is always empty. */
typedef void (*gw_token_fn)(void *user, size_t input, int32_t id, const char *text, size_t text_size);

/* An input is the prompt of a decoder, or the source of an encoder-decoder. With Whisper it is the decoder's
 * prompt, a text is given no special tokens, and the request has the features. It gives what it would give alone. A
 * text is truncated only if the request sets max_tokens; one that passes the model's limit is an error. `cancel` is
 * also asked while a search runs. `options` and `token` may be NULL. On failure *out is NULL. */
GW_API gw_status gw_generate(gw_session *session, const gw_request *request, const gw_generation_options *options,
                             gw_token_fn token, gw_generated **out, gw_error *err);
GW_API void gw_generated_destroy(gw_generated *generated);

/* Best first. Returns 0 past the input's last hypothesis. Its text and ids last as long as the gw_generated. */
GW_API int gw_generated_get(const gw_generated *generated, size_t input, int32_t rank, gw_hypothesis *out);

/* FP32 [length, vocabulary_size], in the caller's host memory of `capacity` floats: the logits of the token after each
 * of the decoder's. An encoder-decoder needs `decoder_ids`, from its start token on; a decoder alone takes none. */
GW_API gw_status gw_logits(gw_session *session, const int32_t *ids, size_t count, const int32_t *decoder_ids,
                           size_t decoder_count, float *out, size_t capacity, gw_error *err);

#endif
