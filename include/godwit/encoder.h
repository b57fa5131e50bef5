/* What encoder models compute: embeddings, logits and hidden states.
 *
 * A call takes any number of inputs, batches them by tokens without padding, and writes FP32 results in input order
 * to the caller's host memory. `capacity` counts the floats that `out` holds. A result that is not finite is an
 * error. After any failure the session still works. */
#ifndef GODWIT_ENCODER_H
#define GODWIT_ENCODER_H

#include <godwit/model.h>

/* A text, a pair of texts, or ids; leave the other fields zero. An over-long text is truncated, and counted in
 * gw_session_stats. Ids are used as given, so too many of them are an error. */
typedef struct gw_input {
    const char *text; /* UTF-8 */
    size_t text_size;
    const char *pair;
    size_t pair_size;
    const int32_t *ids;      /* special tokens included */
    const int32_t *type_ids; /* NULL: all zero */
    size_t id_count;
} gw_input;

typedef struct gw_request {
    size_t size;
    const gw_input *inputs;
    size_t count;
    const char *prompt;      /* goes before each text, pair or query; default: NULL, the folder's default prompt */
    const char *prompt_name; /* or one of the folder's named prompts; default: NULL */
    int64_t max_tokens;      /* where texts are truncated; default: 0, the model's own limit */
    gw_progress_fn progress; /* inputs done, after each batch */
    gw_cancel_fn cancel;     /* asked before each batch */
    void *user;
    const float *features; /* for gw_generate() with Whisper: a window for each input, as in speech.h */
    size_t feature_count;  /* of floats, in all */
} gw_request;

GW_API void gw_request_init(gw_request *request, size_t size);

/* [count, embedding_size], as sentence-transformers computes it. */
GW_API gw_status gw_embed(gw_session *session, const gw_request *request, float *out, size_t capacity, gw_error *err);

/* [count, labels], raw logits. */
GW_API gw_status gw_classify(gw_session *session, const gw_request *request, float *out, size_t capacity,
                             gw_error *err);

/* [count], the raw logit of each input as a document for `query`. The model must have one label. Query and
 * documents are all texts, or all ids (each with its special tokens, joined as the model's pair template does). */
GW_API gw_status gw_rerank(gw_session *session, const gw_input *query, const gw_request *request, float *out,
                           size_t capacity, gw_error *err);

/* The last layer, [all tokens, hidden_size], one input after another. Inputs must be ids. With a NULL `out` and a
 * capacity of 0 the model runs and the states stay on the device, unchecked: that times the forward pass alone. */
GW_API gw_status gw_hidden_states(gw_session *session, const gw_request *request, float *out, size_t capacity,
                                  gw_error *err);

#endif
