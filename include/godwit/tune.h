/* Tuning GEMMs, and the tactic file that keeps the results. docs/gemm.md has the method and the file's format.
 *
 * Where a tactic file's path is NULL, it is $GODWIT_TACTICS or else the device's file in $XDG_CACHE_HOME/godwit, which
 * is ~/.cache/godwit by default. An empty path or variable means no file. */
#ifndef GODWIT_TUNE_H
#define GODWIT_TUNE_H

#include <godwit/context.h>
#include <godwit/model.h>

/* The outcome for one GEMM. Its strings last until the callback returns. */
typedef struct gw_tune_report {
    size_t size;
    const char *problem; /* "8 x 2304 x 768 fp16, bias" */
    const char *kernel, *tactic;
    double microseconds;
    const char *untuned_kernel, *untuned_tactic; /* what the estimates choose */
    double untuned_microseconds;
    int64_t candidates; /* that were checked and timed */
} gw_tune_report;

typedef void (*gw_tune_report_fn)(void *user, const gw_tune_report *report);

typedef struct gw_tune_desc {
    size_t size;
    /* For each GEMM. Tactics are tried in the order of their estimates, and no new group of them starts once this time
     * has passed; default: 0.5 */
    double seconds;
    gw_tune_report_fn report;
    gw_progress_fn progress; /* GEMMs done */
    gw_cancel_fn cancel;     /* asked between groups of tactics */
    gw_warning_fn warning;   /* told of a tactic that fails or gives a wrong result, which is then left out */
    void *user;
} gw_tune_desc;

GW_API void gw_tune_desc_init(gw_tune_desc *desc, size_t size);

/* Adds the tactics that the context's plans have profiled to a file, or to the context's own if `path` is NULL. The
 * file is replaced atomically, and several processes may save to it at once. */
GW_API gw_status gw_context_save_tactics(gw_context *context, const char *path, gw_error *err);

/* A batch that a model is expected to run. */
typedef struct gw_tune_size {
    int64_t sequences;
    int64_t tokens; /* in all */
    int64_t beams;  /* 1 unless the model generates */
} gw_tune_size;

/* Tunes the GEMMs of these batches or, if `count` is 0, of all the usual ones, and adds them to a tactic file, which
 * models that are opened later read. desc may be NULL. A call that fails or is cancelled saves what it has finished. */
GW_API gw_status gw_model_tune(const gw_model *model, const gw_tune_size *sizes, size_t count, const char *tactic_file,
                               const gw_tune_desc *desc, gw_error *err);

/* The path that `tactic_file` stands for on the model's device; empty for none. */
GW_API gw_status gw_model_tactic_file(const gw_model *model, const char *tactic_file, char *path, size_t capacity,
                                      gw_error *err);

#endif
