#include "tasks/batcher.h"

#include <string.h>

gw_status gw_batcher_begin(gw_batcher *batcher, const gw_job *job, gw_error *err)
{
    batcher->job = job;
    batcher->next_input = 0;
    if (!job->has_texts)
        return GW_OK;
    if (!batcher->texts)
        GW_TRY(gw_texts_create(job->model->threads, batcher->max_tokens, &batcher->texts, err));
    return gw_texts_begin(batcher->texts, job, &batcher->prompt_tokens, err);
}

void gw_batcher_release(gw_batcher *batcher)
{
    gw_texts_destroy(batcher->texts);
    for (int i = 0; i < GW_INDICES; i++)
        gw_free(batcher->indices[i]);
}

static void write_positions(const gw_architecture *model, const int32_t *ids, int32_t count, int32_t *positions)
{
    int32_t next = model->first_position;
    int32_t unplaced = model->unplaced_id;
    if (unplaced < 0) {
        for (int32_t i = 0; i < count; i++)
            positions[i] = next + i;
        return;
    }
    for (int32_t i = 0; i < count; i++)
        positions[i] = ids[i] == unplaced ? model->first_position - 1 : next++;
}

static void write_tokens(const gw_encoded *tokens, int32_t *ids, int32_t *type_ids)
{
    size_t bytes = (size_t)tokens->count * sizeof *ids;
    memcpy(ids, tokens->ids, bytes);
    if (tokens->type_ids)
        memcpy(type_ids, tokens->type_ids, bytes);
    else
        memset(type_ids, 0, bytes);
}

static void write_pair(const gw_job *job, const gw_input *document, int32_t *ids, int32_t *type_ids)
{
    const gw_pair_layout *layout = &job->model->pairs;
    size_t at = job->query->id_count;
    write_tokens(&(gw_encoded){.ids = job->query->ids, .count = (int32_t)at}, ids, type_ids);
    if (layout->doubles_separator) {
        ids[at] = ids[at - 1];
        type_ids[at++] = 0;
    }
    for (size_t i = 1; i < document->id_count; i++, at++) {
        ids[at] = document->ids[i];
        type_ids[at] = layout->second_type;
    }
}

static gw_status append(gw_batcher *batcher, const gw_input *input, const gw_encoded *tokens, gw_packed *packed,
                        gw_error *err)
{
    const gw_job *job = batcher->job;
    int32_t *places[GW_INDICES];
    for (int i = 0; i < GW_INDICES; i++) {
        size_t needed = (size_t)packed->tokens + (size_t)tokens->count;
        if (!gw_reserve((void *)&batcher->indices[i], &batcher->capacities[i], needed, sizeof(int32_t)))
            return GW_OUT_OF_MEMORY(err);
        packed->batch.indices[i] = batcher->indices[i];
        places[i] = batcher->indices[i] + packed->tokens;
    }
    if (job->query && !input->text)
        write_pair(job, input, places[GW_TOKEN_IDS], places[GW_TYPE_IDS]);
    else
        write_tokens(tokens, places[GW_TOKEN_IDS], places[GW_TYPE_IDS]);
    write_positions(&job->model->architecture, places[GW_TOKEN_IDS], tokens->count, places[GW_POSITIONS]);

    packed->tokens += tokens->count;
    packed->truncated_inputs += tokens->truncated;
    batcher->offsets[++packed->batch.sequences] = packed->tokens;
    return GW_OK;
}

static gw_status next_tokens(gw_batcher *batcher, const gw_input *input, gw_encoded *out, gw_error *err)
{
    if (!input->text) {
        int32_t count = (int32_t)gw_job_joined_length(batcher->job, input);
        *out = (gw_encoded){.ids = input->ids, .type_ids = input->type_ids, .count = count};
        return GW_OK;
    }
    gw_status status = gw_texts_get(batcher->texts, batcher->next_input, out, err);
    if (status != GW_OK)
        gw_job_blame(batcher->job, batcher->next_input, err);
    return status;
}

gw_status gw_batcher_next(gw_batcher *batcher, gw_packed *out, gw_error *err)
{
    const gw_request *request = &batcher->job->request;
    *out = (gw_packed){.batch = {.offsets = batcher->offsets}, .first_input = batcher->next_input};
    gw_batch *batch = &out->batch;
    for (; batcher->next_input < request->count && batch->sequences < GW_MAX_BATCH_SEQUENCES; batcher->next_input++) {
        const gw_input *input = &request->inputs[batcher->next_input];
        gw_encoded tokens;
        GW_TRY(next_tokens(batcher, input, &tokens, err));
        /* A batch has one prompt length, and ids have no prompt. */
        int32_t prompt_tokens = input->text ? batcher->prompt_tokens : 0;
        bool fits = out->tokens + tokens.count <= batcher->max_tokens && prompt_tokens == batch->prompt_tokens;
        if (batch->sequences > 0 && !fits)
            break;
        batch->prompt_tokens = prompt_tokens;
        GW_TRY(append(batcher, input, &tokens, out, err));
    }
    return GW_OK;
}
