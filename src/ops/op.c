#include "ops/op.h"

#include "ops/rows.h"

#include <math.h>
#include <string.h>

const char *gw_kernel_declines(const gw_kernel *kernel, const gw_device *device, const gw_problem *problem)
{
    const char *reason = kernel->declines(device, problem);
    if (!reason && !kernel->run)
        return "is not in this build";
    return reason;
}

const gw_kernel *gw_op_find(const gw_op *op, const char *name)
{
    for (const gw_kernel *kernel = op->kernels; kernel->name; kernel++)
        if (strcmp(kernel->name, name) == 0)
            return kernel;
    return NULL;
}

int gw_op_candidates(const gw_op *op, const gw_kernel *kernel, const gw_device *device, const gw_problem *problem,
                     gw_candidate out[GW_MAX_TACTICS])
{
    out[0] = (gw_candidate){.microseconds = INFINITY};
    const int count = kernel->tactics ? kernel->tactics(device, problem, out) : 1;
    /* By its check, since tests copy an op to change its table. */
    if (op->validate != gw_gemm_op.validate || device->kind != GW_CUDA)
        return count;
    const gw_gemm_problem *gemm = &problem->gemm;
    for (int i = 0; i < count; i++) {
        if (gemm->overlap_ratio.is_set)
            out[i].tactic.overlap_ratio = gemm->overlap_ratio.value;
        if (gemm->prefetch_ratio.is_set)
            out[i].tactic.prefetch_ratio = gemm->prefetch_ratio.value;
    }
    return count;
}

gw_choice gw_choice_of(const gw_kernel *kernel, gw_tactic tactic, const gw_device *device, const gw_problem *problem)
{
    return (gw_choice){kernel, tactic, kernel->workspace ? kernel->workspace(device, problem) : 0};
}

/* Of equal estimates, the one listed first. */
static gw_candidate best_tactic(const gw_op *op, const gw_kernel *kernel, const gw_device *device,
                                const gw_problem *problem)
{
    gw_candidate candidates[GW_MAX_TACTICS];
    int count = gw_op_candidates(op, kernel, device, problem, candidates);
    int best = 0;
    for (int i = 1; i < count; i++)
        if (candidates[i].microseconds < candidates[best].microseconds)
            best = i;
    return candidates[best];
}

static gw_status explain_refusal(const gw_op *op, const gw_device *device, const gw_problem *problem, gw_error *err)
{
    char problem_text[192], reasons[sizeof err->reason] = "";
    op->describe(problem, problem_text, sizeof problem_text);
    for (const gw_kernel *kernel = op->kernels; kernel->name; kernel++) {
        const char *reason = gw_kernel_declines(kernel, device, problem);
        gw_text_append(reasons, sizeof reasons, "%s%s %s", kernel == op->kernels ? "" : "; ", kernel->name,
                       reason ? reason : "needs more workspace");
    }
    return GW_FAIL(err, GW_UNSUPPORTED, "no %s kernel takes %s on %s: %s", op->name, problem_text, device->name,
                   reasons);
}

static gw_status choose_among_all(const gw_op *op, const gw_device *device, const gw_problem *problem,
                                  size_t workspace_bytes, gw_choice *out, gw_error *err)
{
    const gw_kernel *chosen = NULL;
    gw_candidate lowest = {0};
    for (const gw_kernel *kernel = op->kernels; kernel->name; kernel++) {
        if ((chosen && !kernel->tactics) || gw_kernel_declines(kernel, device, problem))
            continue;
        if (kernel->workspace && kernel->workspace(device, problem) > workspace_bytes)
            continue;
        const gw_candidate best = best_tactic(op, kernel, device, problem);
        if (!chosen || best.microseconds < lowest.microseconds) {
            chosen = kernel;
            lowest = best;
        }
        if (!kernel->tactics)
            break;
    }
    if (!chosen)
        return explain_refusal(op, device, problem, err);
    *out = gw_choice_of(chosen, lowest.tactic, device, problem);
    return GW_OK;
}

static gw_status choose_row(const gw_op *op, const gw_device *device, const gw_problem *problem, const char *name,
                            gw_choice *out, gw_error *err)
{
    char text[512] = "";
    const gw_kernel *kernel = gw_op_find(op, name);
    if (!kernel) {
        for (kernel = op->kernels; kernel->name; kernel++)
            gw_text_append(text, sizeof text, "%s%s", text[0] ? ", " : "", kernel->name);
        return GW_FAIL(err, GW_INVALID, "there is no %s kernel \"%.64s\": the kernels are %s", op->name, name, text);
    }
    const char *reason = gw_kernel_declines(kernel, device, problem);
    if (reason) {
        op->describe(problem, text, sizeof text);
        return GW_FAIL(err, GW_UNSUPPORTED, "the %s kernel %s does not take %s on %s: it %s", op->name, name, text,
                       device->name, reason);
    }
    *out = gw_choice_of(kernel, best_tactic(op, kernel, device, problem).tactic, device, problem);
    return GW_OK;
}

gw_status gw_op_choose_within(const gw_op *op, const gw_device *device, const gw_problem *problem, const char *name,
                              size_t workspace_bytes, gw_choice *out, gw_error *err)
{
    *out = (gw_choice){0};
    gw_status status = op->validate(problem, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "%s", op->name);
        return status;
    }
    return name ? choose_row(op, device, problem, name, out, err)
                : choose_among_all(op, device, problem, workspace_bytes, out, err);
}

gw_status gw_op_choose_named(const gw_op *op, const gw_device *device, const gw_problem *problem, const char *name,
                             gw_choice *out, gw_error *err)
{
    return gw_op_choose_within(op, device, problem, name, SIZE_MAX, out, err);
}

gw_status gw_op_choose(const gw_op *op, const gw_device *device, const gw_problem *problem, gw_choice *out,
                       gw_error *err)
{
    return gw_op_choose_named(op, device, problem, NULL, out, err);
}

gw_status gw_kernel_launch(const gw_kernel *kernel, const gw_stream *stream, const gw_call *call, gw_error *err)
{
    gw_stream own = *stream;
    own.overlap = stream->overlap && gw_tactic_overlaps(call->tactic);
    return kernel->run(&own, call, err);
}

void gw_tactic_describe(gw_tactic tactic, char *text, size_t size)
{
    if (size == 0)
        return;
    text[0] = '\0';
    if (tactic.tile_m || tactic.tile_n)
        gw_text_append(text, size, "tile %d x %d", tactic.tile_m, tactic.tile_n);
    if (tactic.cluster)
        gw_text_append(text, size, "%scluster %d", text[0] ? ", " : "", tactic.cluster);
    if (tactic.stages)
        gw_text_append(text, size, "%s%d stage%s", text[0] ? ", " : "", tactic.stages, tactic.stages == 1 ? "" : "s");
    if (tactic.overlap_ratio < 0)
        gw_text_append(text, size, "%sno overlap", text[0] ? ", " : "");
    if (tactic.overlap_ratio > 0)
        gw_text_append(text, size, "%soverlap %g", text[0] ? ", " : "", tactic.overlap_ratio);
    if (tactic.prefetch_ratio > 0)
        gw_text_append(text, size, "%sprefetch %g", text[0] ? ", " : "", tactic.prefetch_ratio);
}
