#include "tasks/texts.h"

#include <string.h>

enum {
    MAX_WINDOW_INPUTS = 1024,
    MAX_WINDOW_ROOM = 1 << 20, /* tokens, counting each input as the longest allowed */
    USUAL_TOKEN_BYTES = 4,
    SHARED_WINDOW_BYTES = 16 * 1024, /* less is tokenized in about the time that threads take to wake */
    MAX_TOKENIZER_THREADS = 16
};

typedef struct worker {
    gw_tokens *tokens;
    char *prompted; /* the prompt and a text, joined */
    size_t prompted_capacity;
} worker;

typedef struct slot {
    int32_t count; /* 0: not tokenized */
    bool truncated;
} slot;

struct gw_texts {
    int threads;
    int64_t window_tokens;
    gw_pool *pool;
    worker workers[MAX_TOKENIZER_THREADS];

    const gw_job *job;
    size_t first, end; /* the inputs in the window */
    slot slots[MAX_WINDOW_INPUTS];
    int32_t *room; /* for each slot, max_tokens ids and then as many type ids */
    size_t room_capacity;
};

gw_status gw_texts_create(int threads, int64_t window_tokens, gw_texts **out, gw_error *err)
{
    *out = gw_alloc(1, sizeof **out);
    if (!*out)
        return GW_OUT_OF_MEMORY(err);
    (*out)->threads = (int)gw_min(threads, MAX_TOKENIZER_THREADS);
    (*out)->window_tokens = window_tokens;
    return GW_OK;
}

void gw_texts_destroy(gw_texts *texts)
{
    if (!texts)
        return;
    gw_pool_destroy(texts->pool);
    for (int i = 0; i < texts->threads; i++) {
        gw_tokens_destroy(texts->workers[i].tokens);
        gw_free(texts->workers[i].prompted);
    }
    gw_free(texts->room);
    gw_free(texts);
}

/* Leaves the tokens of the prompt and the input in w->tokens. */
static gw_status encode(const gw_job *job, worker *w, const gw_input *input, gw_error *err)
{
    if (!w->tokens)
        GW_TRY(gw_tokens_create(&w->tokens, err));
    gw_encode_desc desc;
    gw_encode_desc_init(&desc, sizeof desc);
    desc.text = input->text;
    desc.text_size = input->text_size;
    desc.pair = input->pair;
    desc.pair_size = input->pair_size;
    desc.max_tokens = job->max_tokens;
    /* Whisper's template would end the decoder's prompt. */
    desc.special_tokens = !job->model->architecture.speech.frames;
    desc.lowercase = job->model->recipe.lowercase;
    if (job->prompt_size) {
        desc.text_size += job->prompt_size;
        if (!gw_reserve((void *)&w->prompted, &w->prompted_capacity, desc.text_size, 1))
            return GW_OUT_OF_MEMORY(err);
        memcpy(w->prompted, job->prompt, job->prompt_size);
        memcpy(w->prompted + job->prompt_size, input->text, input->text_size);
        desc.text = w->prompted;
    }
    return gw_tokenizer_encode(job->model->tokenizer, &desc, w->tokens, err);
}

/* As sentence-transformers counts: the prompt's tokens when it stands alone, less a closing special token. */
static gw_status count_prompt_tokens(const gw_job *job, worker *w, int32_t *out, gw_error *err)
{
    GW_TRY(encode(job, w, &(gw_input){.text = ""}, err));
    size_t count = gw_tokens_count(w->tokens);
    if (count == 0)
        return GW_OK;
    char *visible = NULL;
    size_t visible_size = 0;
    GW_TRY(gw_tokenizer_decode(job->model->tokenizer, gw_tokens_ids(w->tokens) + count - 1, 1, 1, &visible,
                               &visible_size, err));
    gw_text_free(visible);
    *out = (int32_t)count - (visible_size == 0);
    return GW_OK;
}

gw_status gw_texts_begin(gw_texts *texts, const gw_job *job, int32_t *prompt_tokens, gw_error *err)
{
    texts->job = job;
    texts->first = texts->end = 0;
    *prompt_tokens = 0;
    if (job->prompt_size == 0 || job->model->recipe.pools_prompt)
        return GW_OK;
    gw_status status = count_prompt_tokens(job, &texts->workers[0], prompt_tokens, err);
    if (status != GW_OK)
        gw_error_prefix(err, "the prompt");
    return status;
}

/* What is tokenized for an input: when reranking, the pair of the query and it. */
static gw_input paired_input(const gw_job *job, size_t index)
{
    const gw_input *input = &job->request.inputs[index];
    if (!job->query)
        return *input;
    return (gw_input){.text = job->query->text,
                      .text_size = job->query->text_size,
                      .pair = input->text,
                      .pair_size = input->text_size};
}

static int32_t *slot_ids(const gw_texts *texts, size_t place)
{
    return texts->room + place * 2 * (size_t)texts->job->max_tokens;
}

static gw_status check_tokens(const gw_job *job, const gw_tokens *tokens, gw_error *err)
{
    const gw_model *model = job->model;
    size_t count = gw_tokens_count(tokens);
    if (count == 0)
        return GW_FAIL(err, GW_INVALID, "has no tokens, and this model's tokenizer adds no special ones");
    const int32_t *type_ids = model->usage.gives_type_ids ? gw_tokens_type_ids(tokens) : NULL;
    if (gw_check_ids(model, gw_tokens_ids(tokens), type_ids, count, err) == GW_OK)
        return GW_OK;
    gw_error_prefix(err, "the tokenizer in %s does not fit the model", model->recipe.transformer_dir);
    return GW_BAD_FILE;
}

static gw_status fill_slot(gw_texts *texts, size_t place, worker *w, gw_error *err)
{
    const gw_job *job = texts->job;
    gw_input input = paired_input(job, texts->first + place);
    GW_TRY(encode(job, w, &input, err));
    GW_TRY(check_tokens(job, w->tokens, err));
    size_t count = gw_tokens_count(w->tokens);
    int32_t *ids = slot_ids(texts, place);
    memcpy(ids, gw_tokens_ids(w->tokens), count * sizeof *ids);
    memcpy(ids + count, gw_tokens_type_ids(w->tokens), count * sizeof *ids);
    texts->slots[place] = (slot){.count = (int32_t)count, .truncated = gw_tokens_truncated(w->tokens)};
    return GW_OK;
}

/* A slot that fails stays empty. It is tried again when its turn comes, which gives the reason in input order. */
static void fill_slot_task(void *context, int64_t place, int thread)
{
    gw_texts *texts = context;
    if (texts->job->request.inputs[texts->first + (size_t)place].text)
        (void)fill_slot(texts, (size_t)place, &texts->workers[thread], NULL);
}

static gw_status move_window(gw_texts *texts, size_t first, gw_error *err)
{
    const gw_job *job = texts->job;
    size_t most = (size_t)gw_min(MAX_WINDOW_INPUTS, gw_max(MAX_WINDOW_ROOM / job->max_tokens, 1));
    size_t count = 0;
    size_t bytes = 0;
    for (int64_t tokens = 0; tokens < texts->window_tokens && count < most && first + count < job->request.count;) {
        gw_input input = paired_input(job, first + count);
        size_t size = job->prompt_size + input.text_size + input.pair_size;
        tokens += gw_min((int64_t)(size / USUAL_TOKEN_BYTES) + 2, job->max_tokens);
        bytes += size;
        texts->slots[count++] = (slot){0};
    }
    if (!gw_reserve((void *)&texts->room, &texts->room_capacity, count * 2 * (size_t)job->max_tokens, sizeof(int32_t)))
        return GW_OUT_OF_MEMORY(err);
    texts->first = first;
    texts->end = first + count;
    if (texts->threads == 1 || count == 1 || bytes < SHARED_WINDOW_BYTES)
        return GW_OK;
    if (!texts->pool)
        GW_TRY(gw_pool_create(texts->threads, &texts->pool, err));
    gw_pool_run(texts->pool, (int64_t)count, fill_slot_task, texts);
    return GW_OK;
}

gw_status gw_texts_get(gw_texts *texts, size_t index, gw_encoded *out, gw_error *err)
{
    if (index >= texts->end)
        GW_TRY(move_window(texts, index, err));
    size_t place = index - texts->first;
    const slot *filled = &texts->slots[place];
    if (filled->count == 0)
        GW_TRY(fill_slot(texts, place, &texts->workers[0], err));
    const int32_t *ids = slot_ids(texts, place);
    *out = (gw_encoded){.ids = ids,
                        .type_ids = texts->job->model->usage.gives_type_ids ? ids + filled->count : NULL,
                        .count = filled->count,
                        .truncated = filled->truncated};
    return GW_OK;
}

gw_status gw_texts_encode(gw_texts *texts, size_t index, gw_encoded *out, gw_error *err)
{
    worker *w = &texts->workers[0];
    GW_TRY(encode(texts->job, w, &texts->job->request.inputs[index], err));
    const size_t count = gw_tokens_count(w->tokens);
    if (count > INT32_MAX)
        return GW_FAIL(err, GW_INVALID, "has %zu tokens, and the limit is %d", count, INT32_MAX);
    *out = (gw_encoded){
        .ids = gw_tokens_ids(w->tokens), .count = (int32_t)count, .truncated = gw_tokens_truncated(w->tokens)};
    return count ? check_tokens(texts->job, w->tokens, err) : GW_OK;
}
