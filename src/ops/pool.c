#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const mode_names[GW_POOLINGS] = {
    [GW_POOL_FIRST] = "first",
    [GW_POOL_MAX] = "max",
    [GW_POOL_MEAN] = "mean",
    [GW_POOL_MEAN_SQRT_LENGTH] = "mean_sqrt_length",
    [GW_POOL_WEIGHTED_MEAN] = "weighted_mean",
    [GW_POOL_LAST] = "last",
};

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_pool_problem *pool = &problem->pool;
    GW_TRY(gw_require_size("sequences", pool->sequences, err));
    GW_TRY(gw_require_size("width", pool->width, err));
    GW_TRY(gw_require_present("offsets", pool->offsets, err));
    if (pool->mode_count < 1 || pool->mode_count > GW_POOLINGS)
        return GW_FAIL(err, GW_INVALID, "mode_count is %d, but must be from 1 to %d", pool->mode_count, GW_POOLINGS);
    for (int i = 0; i < pool->mode_count; i++)
        if ((unsigned)pool->modes[i] >= GW_POOLINGS)
            return GW_FAIL(err, GW_INVALID, "mode %d is unknown", (int)pool->modes[i]);
    GW_TRY(gw_require_matrix("x", pool->x, pool->width, err));
    GW_TRY(gw_require_matrix("y", pool->y, pool->mode_count * pool->width, err));
    if (pool->y.dtype != GW_F32)
        return GW_FAIL(err, GW_INVALID, "y is %s, but must be fp32", gw_dtype_name(pool->y.dtype));
    return GW_OK;
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_pool_problem *pool = &problem->pool;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " from %s", pool->sequences, pool->width,
                   gw_dtype_name(pool->x.dtype));
    for (int i = 0; i < pool->mode_count; i++)
        gw_text_append(text, size, ", %s", mode_names[pool->modes[i]]);
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_pool_cuda), NULL, NULL},
    {"cpu_plain", gw_needs_cpu, gw_pool_cpu_plain, NULL, gw_pool_cpu_plain_workspace},
    {0},
};

const gw_op gw_pool_op = {"pool", validate, describe, kernels};
