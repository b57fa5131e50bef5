/* Tunes a model's GEMMs. */
#include "plan/tune.h"
#include "base/timing.h"
#include "calls/tactic_file.h"
#include "tasks/session.h"

#include <inttypes.h>
#include <string.h>

typedef struct sweep {
    int64_t tokens, prompt_tokens, search_rows, windows;
} sweep;

/* Every size up to these. A CPU has only its instruction sets to choose among, and takes far longer to. */
static const sweep on_gpu = {4096, 512, 256, 8}, on_cpu = {64, 32, 8, 1};

static gw_status add_size(gw_gemm_list *list, const gw_model *model, gw_tune_size size, gw_error *err)
{
    enum { MOST_BEAMS = 1 << 16 };
    GW_TRY(gw_require_batch(size.sequences, size.tokens, err));
    if (size.beams < 1 || size.beams > (model->architecture.generates ? MOST_BEAMS : 1))
        return GW_FAIL(err, GW_INVALID,
                       "beams is %" PRId64 ", but must be from 1 to %d, and 1 unless the model generates", size.beams,
                       MOST_BEAMS);
    return gw_gemm_list_add(list, model->graph, gw_model_main_output(model), size.sequences, size.tokens, size.beams,
                            err);
}

static gw_status add_usual_sizes(gw_gemm_list *list, const gw_model *model, gw_error *err)
{
    const sweep most = model->device.kind == GW_CUDA ? on_gpu : on_cpu;
    const bool generates = model->architecture.generates;
    for (int64_t rows = 1; generates && rows <= most.search_rows; rows = gw_gemm_bucket(rows + 1))
        GW_TRY(add_size(list, model, (gw_tune_size){1, 2, rows}, err));
    for (int64_t tokens = gw_row_capacity(1); tokens <= (generates ? most.prompt_tokens : most.tokens);
         tokens = gw_row_capacity(tokens + 1))
        GW_TRY(add_size(list, model, (gw_tune_size){1, tokens, 1}, err));
    for (int64_t windows = 2; model->architecture.speech.frames && windows <= most.windows; windows++)
        GW_TRY(add_size(list, model, (gw_tune_size){windows, windows, 1}, err));
    if (!generates && model->device.kind == GW_CUDA)
        GW_TRY(add_size(list, model, (gw_tune_size){1, GW_GPU_BATCH_TOKENS, 1}, err));
    return GW_OK;
}

typedef struct tuning {
    const gw_model *model;
    const char *file;
    gw_tune_desc desc;
    gw_gemm_list list;
    gw_stream stream;
    gw_tactics results;
} tuning;

/* It saves as it goes, so that an interrupted run loses little, and first of all, to learn that it can. */
static gw_status tune_groups(tuning *t, gw_error *err)
{
    const double seconds_between_saves = 5;
    double next_save = 0;
    int64_t done = 0;
    for (const gw_gemm_group *group = t->list.groups; group < t->list.groups + t->list.count; group++) {
        if (gw_seconds() >= next_save) {
            GW_TRY(gw_tactic_file_save(t->file, &t->model->device, &t->results, err));
            next_save = gw_seconds() + seconds_between_saves;
        }
        if (t->desc.progress)
            t->desc.progress(t->desc.user, done, (int64_t)t->list.listed.count);
        GW_TRY(gw_tune(&gw_gemm_op, &t->stream, group->keys, group->count, SIZE_MAX, &t->desc, &t->results, err));
        done += group->count;
    }
    if (t->desc.progress)
        t->desc.progress(t->desc.user, done, done);
    return GW_OK;
}

static gw_status tune(tuning *t, const gw_tune_size *sizes, size_t count, gw_error *err)
{
    for (size_t i = 0; i < count; i++)
        GW_TRY(add_size(&t->list, t->model, sizes[i], err));
    if (count == 0)
        GW_TRY(add_usual_sizes(&t->list, t->model, err));
    GW_TRY(gw_stream_create(&t->model->device, &t->stream, err));
    const gw_status status = tune_groups(t, err);
    if (status == GW_OK)
        return gw_tactic_file_save(t->file, &t->model->device, &t->results, err);
    if (t->results.count)
        (void)gw_tactic_file_save(t->file, &t->model->device, &t->results, NULL);
    return status;
}

gw_status gw_model_tune(const gw_model *model, const gw_tune_size *sizes, size_t count, const char *tactic_file,
                        const gw_tune_desc *desc, gw_error *err)
{
    if (!model || (count && !sizes))
        return GW_FAIL(err, GW_INVALID, "gw_model_tune() needs a model, and sizes unless their count is 0");
    tuning t = {.model = model, .file = tactic_file};
    GW_TRY(gw_tune_desc_read(desc, &t.desc, err));
    const gw_status status = tune(&t, sizes, count, err);
    gw_stream_destroy(&t.stream);
    gw_tactics_release(&t.results);
    gw_gemm_list_release(&t.list);
    return status;
}

gw_status gw_model_tactic_file(const gw_model *model, const char *tactic_file, char *path, size_t capacity,
                               gw_error *err)
{
    if (!model || !path)
        return GW_FAIL(err, GW_INVALID, "gw_model_tactic_file() needs a model, and a place for the path");
    gw_path found;
    GW_TRY(gw_tactic_file_path(tactic_file, &model->device, &found, err));
    const size_t size = strlen(found.text) + 1;
    if (size > capacity)
        return GW_FAIL(err, GW_INVALID, "the path takes %zu bytes, and there is room for %zu", size, capacity);
    memcpy(path, found.text, size);
    return GW_OK;
}
