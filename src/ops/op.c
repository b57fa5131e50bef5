#include "ops/op.h"

#include "ops/rows.h"

#include <math.h>

const char *gw_kernel_declines(const gw_kernel *kernel, const gw_device *device, const gw_problem *problem)
{
    const char *reason = kernel->declines(device, problem);
    if (!reason && !kernel->run)
        return "is not in this build";
    return reason;
}

/* Of equal estimates, the one listed first. */
static gw_candidate best_tactic(const gw_kernel *kernel, const gw_device *device, const gw_problem *problem)
{
    gw_candidate candidates[GW_MAX_TACTICS];
    int count = kernel->tactics(device, problem, candidates);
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
    for (const gw_kernel *kernel = op->kernels; kernel->name; kernel++)
        gw_text_append(reasons, sizeof reasons, "%s%s %s", kernel == op->kernels ? "" : "; ", kernel->name,
                       gw_kernel_declines(kernel, device, problem));
    return GW_FAIL(err, GW_UNSUPPORTED, "no %s kernel takes %s on %s: %s", op->name, problem_text, device->name,
                   reasons);
}

gw_status gw_op_choose(const gw_op *op, const gw_device *device, const gw_problem *problem, gw_choice *out,
                       gw_error *err)
{
    *out = (gw_choice){0};
    gw_status status = op->validate(problem, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "%s", op->name);
        return status;
    }

    float lowest = INFINITY;
    for (const gw_kernel *kernel = op->kernels; kernel->name; kernel++) {
        if (gw_kernel_declines(kernel, device, problem))
            continue;
        if (kernel->tactics) {
            gw_candidate best = best_tactic(kernel, device, problem);
            if (!out->kernel || best.microseconds < lowest) {
                *out = (gw_choice){.kernel = kernel, .tactic = best.tactic};
                lowest = best.microseconds;
            }
        } else if (!out->kernel) {
            out->kernel = kernel;
            break;
        }
    }
    if (!out->kernel)
        return explain_refusal(op, device, problem, err);
    if (out->kernel->workspace)
        out->workspace_bytes = out->kernel->workspace(device, problem);
    return GW_OK;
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
}
