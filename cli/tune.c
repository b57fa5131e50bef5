/* godwit tune */
#include "commands.h"
#include "job.h"

#include "base/memory.h"
#include "console.h"

#include <godwit/tune.h>

#include <math.h>

typedef struct tally {
    job *job;
    gw_tune_size *sizes;
    size_t size_count, capacity;
    int64_t tuned, compared;
    double log_gains;
    gw_status writing; /* a report that cannot be written does not stop the tuning */
    gw_error why;
} tally;

static void show_progress(void *user, int64_t done, int64_t total)
{
    (void)user;
    console_progress((double)done / (double)gw_max(total, 1), "%lld of %lld GEMMs", (long long)done, (long long)total);
}

static void write_json(output *out, const gw_tune_report *report)
{
    output_printf(
        out,
        "{\"problem\":\"%s\",\"kernel\":\"%s\",\"tactic\":\"%s\",\"microseconds\":%.4g,\"untuned_kernel\":\"%s\","
        "\"untuned_tactic\":\"%s\",\"untuned_microseconds\":%.4g,\"candidates\":%lld}\n",
        report->problem, report->kernel, report->tactic, report->microseconds, report->untuned_kernel,
        report->untuned_tactic, report->untuned_microseconds, (long long)report->candidates);
}

static void write_report(void *user, const gw_tune_report *report)
{
    tally *t = user;
    output *out = t->job->out;
    if (t->job->opts->format == OUTPUT_JSONL) {
        write_json(out, report);
    } else {
        if (t->tuned == 0)
            output_printf(out, "\n%10s %10s %6s  %s\n", "untuned us", "tuned us", "tried", "M x N x K: the fastest");
        output_printf(out, "%10.2f %10.2f %6lld  %s: %s%s%s\n", report->untuned_microseconds, report->microseconds,
                      (long long)report->candidates, report->problem, report->kernel, report->tactic[0] ? ", " : "",
                      report->tactic);
    }
    t->tuned++;
    if (report->untuned_microseconds > 0) {
        t->compared++;
        t->log_gains += log(report->untuned_microseconds / report->microseconds);
    }
    if (t->writing == GW_OK)
        t->writing = output_flush(out, &t->why);
}

static gw_status add_size(job *j, int64_t batch, int64_t length, gw_error *err)
{
    tally *t = j->user;
    int64_t greedy = 1;
    const number_list beams = j->opts->beams.count ? j->opts->beams : (number_list){&greedy, 1, 1};
    if (!gw_reserve((void *)&t->sizes, &t->capacity, t->size_count + beams.count, sizeof *t->sizes))
        return GW_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < beams.count; i++)
        t->sizes[t->size_count++] = (gw_tune_size){batch, batch * length, beams.items[i]};
    return GW_OK;
}

static gw_status tune_model(job *j, gw_error *err)
{
    tally *t = j->user;
    t->job = j;
    char path[PATH_MAX];
    gw_tune_desc desc;
    gw_tune_desc_init(&desc, sizeof desc);
    desc.report = write_report;
    desc.progress = show_progress;
    desc.warning = console_warning_callback;
    desc.user = t;
    if (j->opts->batches.count || j->opts->lengths.count || j->opts->beams.count)
        GW_TRY(job_each_size(j, add_size, err));
    GW_TRY(gw_model_tactic_file(j->model, j->opts->tactics, path, sizeof path, err));
    if (j->opts->format == OUTPUT_TEXT)
        job_write_summary(j);
    const gw_status status = gw_model_tune(j->model, t->sizes, t->size_count, j->opts->tactics, &desc, err);
    console_clear_progress();
    if (status == GW_OK && t->writing != GW_OK)
        return GW_FAIL(err, t->writing, "%s", t->why.reason);
    if (status != GW_OK || j->opts->format != OUTPUT_TEXT)
        return status;
    output_printf(j->out,
                  "\nUntuned choices took %.3f times as long, as a geometric mean.\nSaved %lld tactic%s in %s\n",
                  exp(t->log_gains / (double)gw_max(t->compared, 1)), (long long)t->tuned, plural(t->tuned), path);
    if (j->opts->tactics)
        output_text(j->out, "Later runs use them if --tactics or GODWIT_TACTICS names that file.\n");
    return GW_OK;
}

gw_status run_tune(const options *opts, output *out, gw_error *err)
{
    tally t = {0};
    const gw_status status = job_run_with(opts, out, tune_model, &t, err);
    gw_free(t.sizes);
    return status;
}
