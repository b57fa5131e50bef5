#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_norm_problem *norm = &problem->norm;
    GW_TRY(gw_require_size("rows", norm->rows, err));
    GW_TRY(gw_require_size("width", norm->width, err));
    GW_TRY(gw_require_matrix("x", norm->x, norm->width, err));
    GW_TRY(gw_require_matrix("y", norm->y, norm->width, err));
    if (norm->kind == GW_LAYER_NORM)
        return gw_require_layer_norm(&norm->norm, err);
    if (norm->kind != GW_UNIT_LENGTH && norm->kind != GW_RMS_NORM)
        return GW_FAIL(err, GW_INVALID, "kind %d is unknown", (int)norm->kind);
    if (norm->kind == GW_RMS_NORM && (!norm->norm.gain || norm->norm.shift))
        return GW_FAIL(err, GW_INVALID, "an RMS norm takes a gain and no shift");
    if (norm->kind == GW_UNIT_LENGTH && (norm->norm.gain || norm->norm.shift))
        return GW_FAIL(err, GW_INVALID, "scaling to unit length takes no gain or shift");
    return gw_require_epsilon("the norm", norm->norm.epsilon, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_norm_problem *norm = &problem->norm;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " %s to %s, %s", norm->rows, norm->width,
                   gw_dtype_name(norm->x.dtype), gw_dtype_name(norm->y.dtype),
                   norm->kind == GW_LAYER_NORM ? "layer norm"
                   : norm->kind == GW_RMS_NORM ? "RMS norm"
                                               : "unit length");
}

static const char *cpu_vector_declines(const gw_device *device, gw_cpu_level level, const gw_norm_problem *norm)
{
    if (!gw_has_cpu_level(device, level))
        return gw_needs_cpu_level(level);
    if (norm->x.dtype != GW_F32 || norm->y.dtype != GW_F32)
        return "needs fp32 operands";
    return norm->kind != GW_UNIT_LENGTH ? NULL : "does only layer norms and RMS norms";
}

static const char *cpu_avx512_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX512, &problem->norm);
}

static const char *cpu_avx2_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX2, &problem->norm);
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_norm_cuda), NULL, NULL},
    {"cpu_avx512", cpu_avx512_declines, GW_IF_X86(gw_norm_cpu_avx512), NULL, NULL},
    {"cpu_avx2", cpu_avx2_declines, GW_IF_X86(gw_norm_cpu_avx2), NULL, NULL},
    {"cpu_plain", gw_needs_cpu, gw_norm_cpu_plain, NULL, gw_norm_cpu_plain_workspace},
    {0},
};

const gw_op gw_norm_op = {"norm", validate, describe, kernels};
