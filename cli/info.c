/* godwit info */
#include "commands.h"
#include "job.h"

#include "base/memory.h"
#include "console.h"

#include <godwit/device.h>

#include <stdio.h>
#include <string.h>

static gw_status write_device(const char *name, output *out, gw_error *err)
{
    gw_device_info device = {.size = sizeof device};
    GW_TRY(gw_device_describe(name, &device, err));
    output_printf(out, "%-8s %s, %.1f GiB, ", device.name, device.description, mebibytes(device.memory_bytes) / 1024);
    if (device.compute_capability)
        output_printf(out, "compute capability %d.%d, %d multiprocessors\n", device.compute_capability / 10,
                      device.compute_capability % 10, device.processors);
    else
        output_printf(out, "%d thread%s\n", device.processors, plural(device.processors));
    return GW_OK;
}

static gw_status write_devices(const options *opts, output *out, gw_error *err)
{
    output_printf(out, "godwit %s\n", gw_version());
    if (opts->device)
        return write_device(opts->device, out, err);
    GW_TRY(write_device("cpu", out, err));
    gw_error why_none;
    int32_t gpus = gw_gpu_count(&why_none);
    if (gpus == 0)
        output_printf(out, "%-8s none: %s\n", "cuda", why_none.reason);
    for (int32_t i = 0; i < gpus; i++) {
        char name[24];
        (void)snprintf(name, sizeof name, "cuda:%d", i);
        GW_TRY(write_device(name, out, err));
    }
    return GW_OK;
}

typedef struct distinct_step {
    size_t start, size;
    int64_t repeats;
} distinct_step;

/* Layers repeat, so steps that read the same are kept once and counted. */
typedef struct explanation {
    output text; /* never flushed: the distinct steps, then the one being reported */
    distinct_step *steps;
    size_t count, capacity;
    size_t current_start;
    int64_t current_step;
} explanation;

static void finish_step(explanation *e)
{
    size_t start = e->current_start, size = e->text.size - start;
    if (size == 0)
        return;
    for (distinct_step *step = e->steps; step < e->steps + e->count; step++)
        if (step->size == size && memcmp(e->text.bytes + step->start, e->text.bytes + start, size) == 0) {
            step->repeats++;
            e->text.size = start;
            return;
        }
    if (gw_reserve((void *)&e->steps, &e->capacity, e->count + 1, sizeof *e->steps))
        e->steps[e->count++] = (distinct_step){start, size, 1};
    else
        e->text.out_of_memory = true;
    e->current_start = e->text.size;
}

static void add_report(void *user, const gw_kernel_report *report)
{
    explanation *e = user;
    if (report->step != e->current_step) {
        finish_step(e);
        e->current_step = report->step;
        output_printf(&e->text, "%s: %s\n", report->op, report->problem);
    }
    const char *words = report->chosen ? report->chosen : report->declined;
    output_printf(&e->text, "         %-4s %s%s%s\n", report->chosen ? "runs" : "not", report->kernel,
                  words && *words ? ": " : "", words ? words : "");
}

static gw_status explain_size(job *j, int64_t batch, int64_t length, gw_error *err)
{
    explanation e = {.current_step = -1};
    gw_status status = gw_model_explain(j->model, batch, batch * length, add_report, &e, err);
    finish_step(&e);
    output_printf(j->out, "\nKernels for %lld sequence%s of %lld token%s:\n", (long long)batch, plural(batch),
                  (long long)length, plural(length));
    for (size_t i = 0; i < e.count; i++) {
        output_printf(j->out, "%4lld x ", (long long)e.steps[i].repeats);
        output_bytes(j->out, e.text.bytes + e.steps[i].start, e.steps[i].size);
    }
    j->out->out_of_memory |= e.text.out_of_memory;
    gw_free(e.text.bytes);
    gw_free(e.steps);
    return status;
}

static void write_labels(const job *j)
{
    enum { SHOWN_LABELS = 10 };
    output_printf(j->out, "%-8s %d:", "labels", j->info.labels);
    for (int32_t i = 0; i < j->info.labels && i < SHOWN_LABELS; i++) {
        const char *label = gw_model_label(j->model, i);
        output_text(j->out, i ? ", " : " ");
        output_excerpt(j->out, label, strlen(label));
    }
    output_text(j->out, j->info.labels > SHOWN_LABELS ? ", ...\n" : "\n");
}

static gw_status describe_model(job *j, gw_error *err)
{
    const gw_model_info *info = &j->info;
    output_printf(j->out, "\n%-8s %s\n%-8s ", "folder", j->folder, "model");
    job_write_summary(j);
    output_printf(j->out, "%-8s %d layers of width %d, a vocabulary of %d, at most %d tokens\n", "shape", info->layers,
                  info->hidden_size, info->vocabulary_size, info->max_tokens);
    if (info->encoder_layers)
        output_printf(j->out, "%-8s %d more layers\n", "encoder", info->encoder_layers);
    if (info->mel_bins)
        output_printf(j->out, "%-8s windows of %g s, as %d frames of %d mel bins\n", "speech", info->mel_frames / 100.0,
                      info->mel_frames, info->mel_bins);
    if (!info->generates)
        output_printf(j->out, "%-8s %d values from at most %d tokens\n", "embed", info->embedding_size,
                      info->max_embed_tokens);
    if (info->labels)
        write_labels(j);
    return job_each_size(j, explain_size, err);
}

gw_status run_info(const options *opts, output *out, gw_error *err)
{
    GW_TRY(write_devices(opts, out, err));
    return opts->model ? job_run(opts, out, describe_model, err) : GW_OK;
}
