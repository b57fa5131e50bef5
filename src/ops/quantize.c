#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"
#include "problem/quantize_scale.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_quantize_problem *quantize = &problem->quantize;
    GW_TRY(gw_require_size("rows", quantize->rows, err));
    GW_TRY(gw_require_size("width", quantize->width, err));
    GW_TRY(gw_require_matrix("x", quantize->x, quantize->width, err));
    GW_TRY(gw_require_matrix_or_e4m3("y", quantize->y, quantize->width, err));
    if (quantize->y.dtype != GW_E4M3)
        return GW_FAIL(err, GW_INVALID, "y is %s, but must be e4m3", gw_dtype_name(quantize->y.dtype));
    return gw_require_present("scales", quantize->scales, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_quantize_problem *quantize = &problem->quantize;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " %s to e4m3, %s %s", quantize->rows, quantize->width,
                   gw_dtype_name(quantize->x.dtype), quantize->dynamic ? "dynamic" : "static",
                   quantize->each_row ? "row scales" : "scale");
}

static size_t workspace(const gw_device *device, const gw_problem *problem)
{
    (void)device;
    return problem->quantize.dynamic && !problem->quantize.each_row ? GW_QUANTIZE_PEAKS * sizeof(float) : 0;
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_quantize_cuda), NULL, workspace},
    {"cpu_plain", gw_needs_cpu, gw_quantize_cpu_plain, NULL, workspace},
    {0},
};

const gw_op gw_quantize_op = {"quantize", validate, describe, kernels};
