#include "tasks/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const gw_request default_request = {.size = sizeof default_request};

void gw_request_init(gw_request *request, size_t size)
{
    gw_desc_write(request, size, &default_request, sizeof default_request);
}

void gw_job_blame(const gw_job *job, size_t index, gw_error *err)
{
    gw_error_prefix(err, "%s %zu", job->query ? "document" : "input", index);
}

static gw_status check_range(const int32_t *values, size_t count, int32_t limit, const char *what, gw_error *err)
{
    /* With no early exit, this loop vectorises. */
    uint32_t outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= (uint32_t)values[i] >= (uint32_t)limit;
    for (size_t i = 0; outside && i < count; i++)
        if (values[i] < 0 || values[i] >= limit)
            return GW_FAIL(err, GW_INVALID, "token %zu has %s %d, and the model's %ss run from 0 to %d", i, what,
                           values[i], what, limit - 1);
    return GW_OK;
}

gw_status gw_check_ids(const gw_model *model, const int32_t *ids, const int32_t *type_ids, size_t count, gw_error *err)
{
    GW_TRY(check_range(ids, count, model->architecture.vocabulary_size, "id", err));
    if (!type_ids)
        return GW_OK;
    return check_range(type_ids, count, (int32_t)gw_max(model->architecture.token_types, 1), "type id", err);
}

gw_status gw_check_id_list(const gw_model *model, const char *name, const int32_t *ids, size_t count, gw_error *err)
{
    if (!ids || count == 0 || count > (size_t)model->architecture.max_tokens)
        return GW_FAIL(err, GW_INVALID, "there are %zu %s, and the model takes from 1 to %d", ids ? count : 0, name,
                       model->architecture.max_tokens);
    gw_status status = gw_check_ids(model, ids, NULL, count, err);
    if (status != GW_OK)
        gw_error_prefix(err, "%s", name);
    return status;
}

int64_t gw_job_joined_length(const gw_job *job, const gw_input *input)
{
    int64_t length = (int64_t)input->id_count;
    return job->query ? (int64_t)job->query->id_count + job->model->pairs.doubles_separator + length - 1 : length;
}

static gw_status check_text(const gw_job *job, const gw_input *input, gw_error *err)
{
    if (input->ids || input->type_ids || input->id_count)
        return GW_FAIL(err, GW_INVALID, "has both a text and ids; give one of them");
    if (!input->pair && input->pair_size)
        return GW_FAIL(err, GW_INVALID, "has a pair_size but no pair");
    if (input->pair && job->query)
        return GW_FAIL(err, GW_INVALID, "is a pair, and reranking takes single texts");
    if (job->output == GW_HIDDEN_STATES)
        return GW_FAIL(err, GW_INVALID, "is a text, and hidden states are computed from ids; tokenize it first");
    if (!job->model->tokenizer)
        return GW_FAIL(err, GW_BAD_FILE, "is a text, and %s has no tokenizer.json; add that file, or give ids",
                       job->model->recipe.transformer_dir);
    return GW_OK;
}

static gw_status check_id_list(const gw_job *job, const gw_input *input, gw_error *err)
{
    int32_t max_tokens = job->model->architecture.max_tokens;
    if (input->text_size || input->pair || input->pair_size)
        return GW_FAIL(err, GW_INVALID, "has a text_size or a pair, but no text");
    if (!input->ids || input->id_count == 0)
        return GW_FAIL(err, GW_INVALID, "is empty: an input needs a text, or at least one id");
    if (input->id_count > (size_t)max_tokens)
        return GW_FAIL(err, GW_INVALID, "has %zu ids, and the model takes at most %d", input->id_count, max_tokens);
    if (job->request.prompt_name || (job->request.prompt && *job->request.prompt))
        return GW_FAIL(err, GW_INVALID, "is ids, and a prompt can only go before a text");
    if (job->query && input->type_ids)
        return GW_FAIL(err, GW_INVALID, "has type ids, and reranking sets its own");
    return gw_check_ids(job->model, input->ids, input->type_ids, input->id_count, err);
}

static gw_status check_input(const gw_job *job, const gw_input *input, gw_error *err)
{
    if (job->query && !input->text != !job->query->text)
        return GW_FAIL(err, GW_INVALID, "a query and its documents must be all texts or all ids");
    if (input->text)
        return check_text(job, input, err);
    GW_TRY(check_id_list(job, input, err));
    int64_t length = gw_job_joined_length(job, input);
    if (length > job->model->architecture.max_tokens)
        return GW_FAIL(err, GW_INVALID, "has %" PRId64 " ids with the query, and the model takes at most %d", length,
                       job->model->architecture.max_tokens);
    return GW_OK;
}

static gw_status check_query(const gw_job *job, const gw_input *query, gw_error *err)
{
    const gw_model *model = job->model;
    gw_status status = query->text ? check_text(job, query, err) : check_id_list(job, query, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "the query");
        return status;
    }
    bool joinable = model->pairs.known && model->pairs.second_type < gw_max(model->architecture.token_types, 1);
    if (!query->text && !joinable)
        return GW_FAIL(err, GW_UNSUPPORTED, "%s: its pair template cannot be applied to ids; give texts", model->dir);
    return GW_OK;
}

static gw_status unknown_prompt(const gw_model *model, const char *name, gw_error *err)
{
    char known[256] = "";
    for (size_t i = 0; i < model->recipe.prompt_count; i++) {
        size_t length = strlen(known);
        (void)snprintf(known + length, sizeof known - length, "%s\"%s\"", i ? ", " : "", model->recipe.prompts[i].name);
    }
    return GW_FAIL(err, GW_INVALID, "%s has no prompt named \"%s\"; it has %s", model->dir, name,
                   *known ? known : "none, so give the prompt's text");
}

static gw_status resolve_prompt(gw_job *job, gw_error *err)
{
    const gw_recipe *recipe = &job->model->recipe;
    const char *name = job->request.prompt_name;
    const char *prompt = job->request.prompt;
    if (prompt && name)
        return GW_FAIL(err, GW_INVALID, "give a prompt or a prompt's name, not both");
    if (name)
        prompt = gw_recipe_prompt(recipe, name);
    if (name && !prompt)
        return unknown_prompt(job->model, name, err);
    if (!prompt && job->output == (recipe->cross_encoder ? GW_LOGITS : GW_EMBEDDINGS))
        prompt = recipe->default_prompt;
    job->prompt = prompt ? prompt : "";
    job->prompt_size = strlen(job->prompt);
    return GW_OK;
}

gw_status gw_job_prepare(const gw_model *model, gw_output output, const gw_input *query, const gw_request *request,
                         gw_job *job, gw_error *err)
{
    *job = (gw_job){.model = model, .request = default_request, .output = output, .query = query};
    GW_TRY(gw_desc_read(&job->request, sizeof job->request, request, "gw_request", err));
    request = &job->request;
    if (request->count && !request->inputs)
        return GW_FAIL(err, GW_INVALID, "the request counts %zu inputs, but its inputs are NULL", request->count);
    if (request->max_tokens < 0 || request->max_tokens > model->architecture.max_tokens)
        return GW_FAIL(err, GW_INVALID, "max_tokens is %" PRId64 ", and the model takes from 1 to %d",
                       request->max_tokens, model->architecture.max_tokens);
    if (output != GW_NEXT_TOKEN_LOGITS && (request->features || request->feature_count))
        return GW_FAIL(err, GW_INVALID, "the request has features, which only gw_generate() takes");
    job->max_tokens = request->max_tokens ? (int32_t)request->max_tokens : model->usage.max_tokens;
    GW_TRY(resolve_prompt(job, err));
    if (query)
        GW_TRY(check_query(job, query, err));

    for (size_t i = 0; i < request->count; i++) {
        const gw_input *input = &request->inputs[i];
        gw_status status = check_input(job, input, err);
        if (status != GW_OK) {
            gw_job_blame(job, i, err);
            return status;
        }
        job->has_texts = job->has_texts || input->text;
        job->id_count += (int64_t)input->id_count;
    }
    return GW_OK;
}

gw_status gw_check_room(size_t capacity, size_t rows, size_t width, gw_error *err)
{
    if (rows > capacity / width)
        return GW_FAIL(err, GW_INVALID, "the output has room for %zu floats, and the result is %zu rows of %zu",
                       capacity, rows, width);
    return GW_OK;
}

bool gw_all_finite(const float *values, size_t count)
{
    /* An exponent of all ones carries into the sign bit. Unlike isfinite(), this vectorises. */
    const uint32_t exponent = 0x7F800000U;
    const uint32_t exponent_one = 0x00800000U;
    uint32_t carries = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        carries |= (bits & exponent) + exponent_one;
    }
    return carries >> 31U == 0;
}

gw_status gw_check_finite(const gw_model *model, const float *results, size_t count, gw_error *err)
{
    if (gw_all_finite(results, count))
        return GW_OK;
    bool narrow = model->activations == GW_F16;
    return GW_FAIL(err, narrow ? GW_UNSUPPORTED : GW_BAD_FILE, "its result is not finite in %s; %s",
                   gw_dtype_name(model->activations),
                   narrow ? "the model may pass that type's range, so load it as bf16 or fp32"
                          : "the model's weights may be damaged");
}
