/* Greedy search, beam search and sampling over your own model's logits, with transformers' results.
 *
 *     gw_search_create(&desc, &search, &err);
 *     for (int32_t open = 1; open;) {
 *         ... run the model: first on the prompts, later on `tokens`, with its cache reordered by `parents` ...
 *         gw_search_next(search, logits, rows, stride, tokens, parents, &err);
 *         gw_search_open_inputs(search, &open, &err);
 *     }
 *     gw_search_result(search, 0, 0, &result, &err);
 *
 * Each prompt owns gw_search_rows() / count consecutive rows: its beams, or its samples. One thread at a time may use
 * a search. */
#ifndef GODWIT_SEARCH_H
#define GODWIT_SEARCH_H

#include <godwit/generate.h>

typedef struct gw_search gw_search;

typedef struct gw_search_desc {
    size_t size;
    const char *device;                   /* where the logits are: "cpu" (default), "cuda" or "cuda:N" */
    void *stream;                         /* on a GPU, the cudaStream_t for all the work; default: NULL */
    const gw_generation_options *options; /* default: NULL */
    const char *model_dir;                /* a folder whose stored options apply beneath those; default: NULL */
    const int32_t *prompt_ids;            /* host memory: the decoder's prompts, one after another, not padded */
    const int32_t *prompt_lengths;        /* host memory, [count] */
    int32_t count;
    int32_t vocabulary_size;
} gw_search_desc;

GW_API void gw_search_desc_init(gw_search_desc *desc, size_t size);

/* Only the stream is retained. On failure *out is NULL. */
GW_API gw_status gw_search_create(const gw_search_desc *desc, gw_search **out, gw_error *err);
GW_API void gw_search_destroy(gw_search *search);

GW_API int32_t gw_search_rows(const gw_search *search);

/* One step. `logits` is FP32 [rows, vocabulary_size], with `stride` floats from row to row; at the first step it may
 * have just one row a prompt. For each of gw_search_rows() rows, `tokens` receives the next token and `parents` the row
 * that it continues. Rows that have ended receive token 0, and their logits are not used. Steps after the end do no
 * harm.
 *
 * All three are in the device's memory. On a GPU the call only enqueues kernels, and can be captured into a graph. */
GW_API gw_status gw_search_next(gw_search *search, const float *logits, int32_t rows, int64_t stride, int32_t *tokens,
                                int32_t *parents, gw_error *err);

/* How many prompts need more steps. Waits for the stream. */
GW_API gw_status gw_search_open_inputs(gw_search *search, int32_t *count, gw_error *err);

/* A prompt's hypotheses, best first, once no input is open. There are num_return_sequences, unless the bans leave
 * fewer; past the last, id_count is 0. The ids last until the next call, and the text is NULL. Fails if any step met
 * logits that are not finite, or had no token left to choose. */
GW_API gw_status gw_search_result(gw_search *search, int32_t input, int32_t rank, gw_hypothesis *out, gw_error *err);

#endif
