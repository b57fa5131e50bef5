#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_probability_problem *probability = &problem->probability;
    GW_TRY(gw_require_size("rows", probability->rows, err));
    GW_TRY(gw_require_size("width", probability->width, err));
    GW_TRY(gw_require_matrix("logits", probability->logits, probability->width, err));
    if (probability->logits.dtype != GW_F32)
        return GW_FAIL(err, GW_INVALID, "logits are %s, but must be fp32", gw_dtype_name(probability->logits.dtype));
    GW_TRY(gw_require_present("live_width", probability->live_width, err));
    GW_TRY(gw_require_present("targets", probability->targets, err));
    return gw_require_present("y", probability->y, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " logits", problem->probability.rows,
                   problem->probability.width);
}

static const gw_kernel kernels[] = {
    {.name = "cuda", .declines = gw_needs_gpu, .run = GW_IF_CUDA(gw_probability_cuda)},
    {.name = "cpu_plain", .declines = gw_needs_cpu, .run = gw_probability_cpu_plain},
    {0},
};

const gw_op gw_probability_op = {"probability", validate, describe, kernels};
