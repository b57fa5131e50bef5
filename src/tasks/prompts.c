#include "tasks/prompts.h"

#include <string.h>

static gw_status find_start_token(gw_prompts *prompts, const gw_model *model, gw_error *err)
{
    const gw_search_settings *settings = prompts->settings;
    const bool has_source = prompts->model->encoder_layers > 0;
    prompts->start_token =
        has_source && settings->decoder_start_token_id >= 0 ? settings->decoder_start_token_id : settings->bos_token_id;
    if (prompts->start_token >= 0 && prompts->start_token < prompts->model->vocabulary_size)
        return GW_OK;
    return GW_FAIL(err, GW_INVALID, "%s names no %s within its vocabulary to start from; pass one as an option",
                   model->dir, has_source ? "decoder_start_token_id" : "bos_token_id");
}

static gw_status tokenize(gw_batcher *batcher, gw_prompts *prompts, size_t index, gw_id_list *out, gw_error *err)
{
    gw_encoded tokens;
    GW_TRY(gw_texts_encode(batcher->texts, index, &tokens, err));
    int32_t *ids = gw_arena_alloc(&prompts->memory, (size_t)tokens.count + 1, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    if (tokens.count)
        memcpy(ids, tokens.ids, (size_t)tokens.count * sizeof *ids);
    *out = (gw_id_list){ids, (size_t)tokens.count};
    prompts->truncated += tokens.truncated;
    return GW_OK;
}

/* As in transformers, a decoder with no prompt starts from its BOS token. */
static gw_status read_input(gw_batcher *batcher, const gw_job *job, gw_prompts *prompts, size_t index, gw_error *err)
{
    const gw_input *input = &job->request.inputs[index];
    const int32_t limit = prompts->model->max_tokens;
    const bool has_source = gw_has_source_text(prompts->model);
    gw_id_list ids = {input->ids, input->id_count};
    if (input->type_ids)
        return GW_FAIL(err, GW_INVALID, "has type ids, and a generating model takes none");
    if (input->text)
        GW_TRY(tokenize(batcher, prompts, index, &ids, err));
    if (ids.count > (size_t)limit)
        return GW_FAIL(err, GW_INVALID, "has %zu tokens, and the model takes at most %d; shorten it, or set max_tokens",
                       ids.count, limit);
    if (has_source && ids.count == 0)
        return GW_FAIL(err, GW_INVALID, "has no tokens, and this model's tokenizer adds no special ones");

    gw_search_prompt *prompt = &prompts->inputs[index];
    *(has_source ? &prompt->source : &prompt->tokens) = ids;
    if (prompt->tokens.count == 0) {
        GW_TRY(find_start_token(prompts, job->model, err));
        prompt->tokens = (gw_id_list){&prompts->start_token, 1};
    }
    return gw_search_max_length(prompts->settings, (int64_t)prompt->tokens.count, limit, &prompts->max_lengths[index],
                                err);
}

gw_status gw_prompts_read(gw_batcher *batcher, const gw_job *job, const gw_search_settings *settings, gw_prompts *out,
                          gw_error *err)
{
    *out = (gw_prompts){.settings = settings, .model = &job->model->architecture, .count = job->request.count};
    out->inputs = gw_arena_alloc(&out->memory, out->count + 1, sizeof *out->inputs);
    out->max_lengths = gw_arena_alloc(&out->memory, out->count + 1, sizeof *out->max_lengths);
    if (!out->inputs || !out->max_lengths)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(gw_batcher_begin(batcher, job, err));
    for (size_t i = 0; i < out->count; i++) {
        gw_status status = read_input(batcher, job, out, i, err);
        if (status != GW_OK) {
            gw_job_blame(job, i, err);
            return status;
        }
    }
    return GW_OK;
}

void gw_prompts_release(gw_prompts *prompts)
{
    gw_arena_release(&prompts->memory);
}

/* A cached token takes several times the memory of a packed one, but most searches end before they touch their room.
 * Plans hold a power of two of inputs, so those count in full. */
int32_t gw_prompts_batch_size(const gw_prompts *prompts, size_t first, int64_t max_batch_tokens)
{
    enum { MAX_ROWS = 512, CACHED_FOR_EACH_PACKED = 4 };
    int64_t tokens = 0, steps = 0, rows = prompts->settings->beams;
    int32_t count = 0;
    for (; first + (size_t)count < prompts->count; count++) {
        const gw_search_prompt *input = &prompts->inputs[first + (size_t)count];
        tokens += (int64_t)(input->source.count + input->tokens.count);
        steps = gw_max(steps, prompts->max_lengths[first + (size_t)count] - (int64_t)input->tokens.count);
        if ((int64_t)count * prompts->settings->beams == rows)
            rows *= 2;
        if (count > 0 &&
            (tokens > max_batch_tokens || rows > MAX_ROWS || rows * steps > CACHED_FOR_EACH_PACKED * max_batch_tokens))
            break;
    }
    return count;
}

static gw_status pack(const gw_search_prompt *inputs, int32_t count, gw_stack stack, int32_t held_back,
                      gw_arena *memory, gw_batch *out, gw_error *err)
{
    int32_t *offsets = gw_arena_alloc(memory, (size_t)count + 1, sizeof *offsets);
    if (!offsets)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < count; i++)
        offsets[i + 1] =
            offsets[i] + (int32_t)(stack == GW_DECODER ? inputs[i].tokens : inputs[i].source).count - held_back;
    int32_t *ids = gw_arena_alloc(memory, 2 * (size_t)offsets[count] + 1, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    int32_t *positions = ids + offsets[count];
    for (int32_t i = 0; i < count; i++) {
        for (int32_t position = 0; position < offsets[i + 1] - offsets[i]; position++) {
            ids[offsets[i] + position] = (stack == GW_DECODER ? inputs[i].tokens : inputs[i].source).ids[position];
            positions[offsets[i] + position] = position;
        }
    }
    *out = (gw_batch){
        .sequences = count, .offsets = offsets, .indices = {[GW_TOKEN_IDS] = ids, [GW_POSITIONS] = positions}};
    return GW_OK;
}

gw_status gw_prompts_pack(const gw_search_prompt *inputs, int32_t count, int32_t held_back, gw_arena *memory,
                          gw_batch *batch, gw_error *err)
{
    gw_batch *decoder = gw_arena_alloc(memory, 1, sizeof *decoder);
    if (!decoder)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(pack(inputs, count, GW_ENCODER, 0, memory, batch, err));
    batch->decoder = decoder;
    return pack(inputs, count, GW_DECODER, held_back, memory, decoder, err);
}
