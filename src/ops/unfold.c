#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_unfold_problem *unfold = &problem->unfold;
    GW_TRY(gw_require_size("windows", unfold->windows, err));
    GW_TRY(gw_require_size("frames", unfold->frames, err));
    GW_TRY(gw_require_size("channels", unfold->channels, err));
    GW_TRY(gw_require_size("step", unfold->step, err));
    if (unfold->frames % unfold->step != 0)
        return GW_FAIL(err, GW_INVALID, "frames is %" PRId64 ", but must be a multiple of the step, %" PRId64,
                       unfold->frames, unfold->step);
    GW_TRY(gw_require_matrix("x", unfold->x, unfold->channels_first ? unfold->frames : unfold->channels, err));
    return gw_require_matrix("y", unfold->y, GW_TAPS * unfold->channels, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_unfold_problem *unfold = &problem->unfold;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " frames of %" PRId64 " %s to %s, step %" PRId64,
                   unfold->windows, unfold->frames, unfold->channels, gw_dtype_name(unfold->x.dtype),
                   gw_dtype_name(unfold->y.dtype), unfold->step);
    if (unfold->channels_first)
        gw_text_append(text, size, ", channels first");
}

static const gw_kernel kernels[] = {
    {.name = "cuda", .declines = gw_needs_gpu, .run = GW_IF_CUDA(gw_unfold_cuda)},
    {.name = "cpu_plain", .declines = gw_needs_cpu, .run = gw_unfold_cpu_plain},
    {0},
};

const gw_op gw_unfold_op = {"unfold", validate, describe, kernels};
