#include "calls/context.h"

#include "base/memory.h"
#include "calls/tactic_file.h"

static const gw_context_desc default_desc = {.size = sizeof default_desc, .device = "auto"};

void gw_context_desc_init(gw_context_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &default_desc, sizeof default_desc);
}

static gw_status set_up(gw_context *context, const gw_context_desc *desc, gw_error *err)
{
    GW_TRY(gw_check_threads(desc->threads, err));
    context->warning = desc->warning;
    context->user = desc->user;
    context->tactic_file = desc->tactic_file ? gw_strdup(desc->tactic_file) : NULL;
    if (desc->tactic_file && !context->tactic_file)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(gw_device_find(desc->device, desc->warning, desc->user, &context->device, err));
    if (context->device.kind == GW_CUDA) {
        context->overlap = context->device.sm >= 90 && !gw_switched_off("GODWIT_PDL");
        return GW_OK;
    }
    if (desc->threads)
        context->device.processors = (int)desc->threads;
    return gw_pool_create(context->device.processors, &context->pool, err);
}

gw_status gw_context_create(const gw_context_desc *desc, gw_context **out, gw_error *err)
{
    if (!out)
        return GW_FAIL(err, GW_INVALID, "gw_context_create() needs a place for the context");
    *out = NULL;
    gw_context_desc settings = default_desc;
    GW_TRY(gw_desc_read(&settings, sizeof settings, desc, "gw_context_desc", err));
    gw_context *context = gw_alloc(1, sizeof *context);
    if (!context)
        return GW_OUT_OF_MEMORY(err);
    context->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    gw_status status = set_up(context, &settings, err);
    if (status == GW_OK)
        *out = context;
    else
        gw_context_destroy(context);
    return status;
}

void gw_context_destroy(gw_context *context)
{
    if (!context)
        return;
    gw_pool_destroy(context->pool);
    gw_tactics_release(&context->known);
    gw_tactics_release(&context->profiled);
    gw_free(context->tactic_file);
    gw_free(context);
}

const char *gw_context_device(const gw_context *context)
{
    return context ? context->device.name : NULL;
}

gw_status gw_context_enter(gw_context *context, void *stream, gw_visit *out, gw_error *err)
{
    if (stream && context->device.kind == GW_CPU)
        return GW_FAIL(err, GW_INVALID, "a stream was given, but the context's device is the CPU");
    *out = (gw_visit){.stream = {.device = &context->device, .cuda = stream, .overlap = context->overlap}};
    if (context->pool && !atomic_exchange(&context->pool_is_taken, true))
        out->stream.pool = context->pool;
    out->previous = gw_stream_enter(&out->stream);
    return GW_OK;
}

void gw_context_leave(gw_context *context, const gw_visit *visit)
{
    gw_stream_leave(&visit->stream, visit->previous);
    if (visit->stream.pool)
        atomic_store(&context->pool_is_taken, false);
}

static gw_status require_workspace(const gw_choice *choice, const void *workspace, size_t bytes, gw_error *err)
{
    if (choice->workspace_bytes == 0)
        return GW_OK;
    if (!workspace || bytes < choice->workspace_bytes)
        return GW_FAIL(err, GW_INVALID, "the workspace has %zu bytes, and the kernel %s needs %zu",
                       workspace ? bytes : 0, choice->kernel->name, choice->workspace_bytes);
    if ((uintptr_t)workspace % GW_WORKSPACE_ALIGNMENT != 0)
        return GW_FAIL(err, GW_INVALID, "the workspace must start on a multiple of %d bytes", GW_WORKSPACE_ALIGNMENT);
    return GW_OK;
}

gw_status gw_context_launch(gw_context *context, void *stream, const gw_choice *choice, const gw_problem *problem,
                            void *workspace, size_t workspace_bytes, gw_error *err)
{
    gw_visit visit;
    GW_TRY(require_workspace(choice, workspace, workspace_bytes, err));
    GW_TRY(gw_context_enter(context, stream, &visit, err));
    const gw_call call = {.problem = *problem, .tactic = choice->tactic, .workspace = workspace};
    gw_status status = gw_kernel_launch(choice->kernel, &visit.stream, &call, err);
    gw_context_leave(context, &visit);
    if (status != GW_OK)
        gw_error_prefix(err, "kernel %s", choice->kernel->name);
    return status;
}

gw_status gw_require_aligned(const char *name, const void *data, gw_dtype dtype, gw_error *err)
{
    if ((uintptr_t)data % (uintptr_t)gw_dtype_size(dtype) != 0)
        return GW_FAIL(err, GW_INVALID, "%s must start on a multiple of %d bytes", name, gw_dtype_size(dtype));
    return GW_OK;
}

gw_status gw_context_read_tactics(gw_context *context, gw_error *err)
{
    if (atomic_load(&context->has_read_tactics))
        return GW_OK;
    /* Outside the lock, which the caller's callback might otherwise wait for. */
    gw_tactics stored = {0};
    gw_status status =
        gw_tactic_file_load(context->tactic_file, &context->device, context->warning, context->user, &stored, err);
    (void)pthread_mutex_lock(&context->lock);
    if (status == GW_OK)
        status = gw_tactics_put_all(&context->known, &stored, err);
    if (status == GW_OK)
        status = gw_tactics_put_all(&context->known, &context->profiled, err);
    (void)pthread_mutex_unlock(&context->lock);
    atomic_store(&context->has_read_tactics, status == GW_OK);
    gw_tactics_release(&stored);
    return status;
}

gw_status gw_context_keep_tactics(gw_context *context, const gw_tactics *profiled, gw_error *err)
{
    (void)pthread_mutex_lock(&context->lock);
    gw_status status = gw_tactics_put_all(&context->known, profiled, err);
    if (status == GW_OK)
        status = gw_tactics_put_all(&context->profiled, profiled, err);
    (void)pthread_mutex_unlock(&context->lock);
    return status;
}

gw_status gw_context_save_tactics(gw_context *context, const char *path, gw_error *err)
{
    if (!context)
        return GW_FAIL(err, GW_INVALID, "gw_context_save_tactics() needs a context");
    (void)pthread_mutex_lock(&context->lock);
    gw_status status =
        gw_tactic_file_save(path ? path : context->tactic_file, &context->device, &context->profiled, err);
    (void)pthread_mutex_unlock(&context->lock);
    return status;
}
