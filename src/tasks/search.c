/* The search over a caller's own logits. */
#include "base/memory.h"
#include "formats/file.h"
#include "formats/generation.h"
#include "ops/op.h"

#include <godwit/search.h>

#include <string.h>

struct gw_search {
    gw_device device;
    gw_stream stream;
    gw_searcher *searcher;
    void *workspace;
    bool started, fetched;
};

void gw_search_desc_init(gw_search_desc *desc, size_t size)
{
    const gw_search_desc defaults = {.size = sizeof defaults, .device = "cpu"};
    gw_desc_write(desc, size, &defaults, sizeof defaults);
}

static gw_status check_desc(const gw_search_desc *desc, gw_error *err)
{
    if (desc->count < 1 || !desc->prompt_ids || !desc->prompt_lengths)
        return GW_FAIL(err, GW_INVALID, "a search needs at least one prompt: set count, prompt_ids and prompt_lengths");
    if (desc->vocabulary_size < 1)
        return GW_FAIL(err, GW_INVALID, "vocabulary_size is %d, but must be at least 1", desc->vocabulary_size);
    if (!desc->device || strcmp(desc->device, "auto") == 0)
        return GW_FAIL(err, GW_INVALID, "name the device that holds the logits: cpu, cuda or cuda:N");
    if (desc->stream && strcmp(desc->device, "cpu") == 0)
        return GW_FAIL(err, GW_INVALID, "a stream is given, but the device is the CPU");
    if (desc->model_dir && !gw_is_folder(desc->model_dir))
        return GW_FAIL(err, GW_BAD_FILE, "%s: is not a folder", desc->model_dir);
    return GW_OK;
}

static gw_status list_prompts(const gw_search_desc *desc, const gw_search_settings *settings, gw_search_prompt *prompts,
                              int32_t *longest, gw_error *err)
{
    const int32_t *ids = desc->prompt_ids;
    for (int32_t input = 0; input < desc->count; input++) {
        int32_t max_length = 0;
        gw_status status = gw_search_max_length(settings, desc->prompt_lengths[input], INT32_MAX, &max_length, err);
        prompts[input].tokens = (gw_id_list){ids, (size_t)desc->prompt_lengths[input]};
        for (int32_t i = 0; status == GW_OK && i < desc->prompt_lengths[input]; i++, ids++)
            if (*ids < 0 || *ids >= desc->vocabulary_size)
                status = GW_FAIL(err, GW_INVALID, "it holds the id %d, but the vocabulary has %d tokens", *ids,
                                 desc->vocabulary_size);
        if (status != GW_OK) {
            gw_error_prefix(err, "prompt %d", input);
            return status;
        }
        *longest = (int32_t)gw_max(*longest, max_length);
    }
    return GW_OK;
}

static gw_status start(gw_search *search, const gw_search_desc *desc, const gw_generation_options *stored,
                       gw_search_prompt *prompts, gw_error *err)
{
    gw_search_settings settings;
    int32_t longest = 0;
    GW_TRY(gw_generation_resolve(stored, desc->options, desc->vocabulary_size, &settings, err));
    GW_TRY(list_prompts(desc, &settings, prompts, &longest, err));
    GW_TRY(gw_device_find(desc->device, NULL, NULL, &search->device, err));
    if (search->device.kind == GW_CPU)
        search->device.processors = 1;
    search->stream = (gw_stream){.device = &search->device, .cuda = desc->stream};
    search->stream.overlap = search->device.sm >= 90 && !gw_switched_off("GODWIT_PDL");

    const gw_search_shape shape = {desc->count, settings.beams, (int32_t)gw_round_up(longest, 16),
                                   desc->vocabulary_size, settings.sampling};
    GW_TRY(gw_searcher_create(&search->device, shape, &search->searcher, err));
    /* The choice of kernel, and so the workspace, does not depend on where the logits are. */
    const gw_search_state *state = gw_searcher_state(search->searcher);
    const gw_problem problem = {.search = {.state = *state, .logits = state->sums, .logits_stride = shape.vocabulary}};
    gw_choice choice;
    GW_TRY(gw_op_choose(&gw_search_op, &search->device, &problem, &choice, err));
    GW_TRY(gw_device_alloc(&search->device, choice.workspace_bytes, &search->workspace, err));
    const gw_search_batch batch = {&settings, prompts, desc->count, INT32_MAX, false};
    return gw_searcher_start(search->searcher, &search->stream, &batch, err);
}

gw_status gw_search_create(const gw_search_desc *desc, gw_search **out, gw_error *err)
{
    if (!out)
        return GW_FAIL(err, GW_INVALID, "out is NULL");
    *out = NULL;
    gw_search_desc own;
    gw_generation_options *stored = NULL;
    gw_search_desc_init(&own, sizeof own);
    GW_TRY(gw_desc_read(&own, sizeof own, desc, "gw_search_desc", err));
    GW_TRY(check_desc(&own, err));
    if (own.model_dir)
        GW_TRY(gw_generation_read(own.model_dir, &stored, err));

    gw_search *search = gw_alloc(1, sizeof *search);
    gw_search_prompt *prompts = gw_alloc(own.count, sizeof *prompts);
    gw_status status = search && prompts ? start(search, &own, stored, prompts, err) : GW_OUT_OF_MEMORY(err);
    gw_free(prompts);
    gw_generation_options_destroy(stored);
    if (status == GW_OK)
        *out = search;
    else
        gw_search_destroy(search);
    return status;
}

void gw_search_destroy(gw_search *search)
{
    if (!search)
        return;
    gw_searcher_destroy(search->searcher);
    gw_device_free(&search->device, search->workspace);
    gw_free(search);
}

int32_t gw_search_rows(const gw_search *search)
{
    if (!search)
        return 0;
    const gw_search_shape shape = gw_searcher_state(search->searcher)->shape;
    return shape.inputs * shape.beams;
}

gw_status gw_search_next(gw_search *search, const float *logits, int32_t rows, int64_t stride, int32_t *tokens,
                         int32_t *parents, gw_error *err)
{
    if (!search || !tokens || !parents)
        return GW_FAIL(err, GW_INVALID, "search, tokens and parents may not be NULL");
    gw_call call = {.workspace = search->workspace};
    gw_search_problem *problem = &call.problem.search;
    *problem = (gw_search_problem){.state = *gw_searcher_state(search->searcher),
                                   .logits = logits,
                                   .logits_stride = stride,
                                   .row_per_input = rows != gw_search_rows(search)};
    if (problem->row_per_input && (search->started || rows != problem->state.shape.inputs))
        return GW_FAIL(err, GW_INVALID, "the logits have %d rows, but must have %d, or at the first step one a prompt",
                       rows, gw_search_rows(search));
    /* The kernels only write these two. */
    problem->state.tokens = tokens;
    problem->state.parents = parents;

    gw_choice choice;
    GW_TRY(gw_op_choose(&gw_search_op, &search->device, &call.problem, &choice, err));
    int previous = gw_stream_enter(&search->stream);
    gw_status status = choice.kernel->run(&search->stream, &call, err);
    gw_stream_leave(&search->stream, previous);
    search->started |= status == GW_OK;
    return status;
}

gw_status gw_search_open_inputs(gw_search *search, int32_t *count, gw_error *err)
{
    if (!search || !count)
        return GW_FAIL(err, GW_INVALID, "search and count may not be NULL");
    return gw_stream_copy(&search->stream, count, &gw_searcher_state(search->searcher)->counts->open_inputs,
                          sizeof *count, err);
}

static gw_status fetch(gw_search *search, gw_error *err)
{
    const gw_status status = gw_searcher_finish(search->searcher, &search->stream, err);
    const int32_t failed = gw_searcher_failed_input(search->searcher);
    if (status != GW_OK && failed >= 0)
        gw_error_prefix(err, "prompt %d", failed);
    search->fetched = status == GW_OK;
    return status;
}

gw_status gw_search_result(gw_search *search, int32_t input, int32_t rank, gw_hypothesis *out, gw_error *err)
{
    if (!search || !out)
        return GW_FAIL(err, GW_INVALID, "search and out may not be NULL");
    const int32_t inputs = gw_searcher_state(search->searcher)->shape.inputs;
    if (input < 0 || input >= inputs || rank < 0)
        return GW_FAIL(err, GW_INVALID, "there is no hypothesis %d of prompt %d: the search has %d prompts", rank,
                       input, inputs);
    if (!search->fetched)
        GW_TRY(fetch(search, err));
    gw_hypothesis found = {0};
    if (rank < gw_searcher_hypotheses(search->searcher, input))
        found = gw_searcher_hypothesis(search->searcher, input, rank);
    gw_desc_write(out, out->size, &found, sizeof found);
    return GW_OK;
}
