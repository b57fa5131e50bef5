#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_elementwise_problem *map = &problem->elementwise;
    GW_TRY(gw_require_size("rows", map->rows, err));
    GW_TRY(gw_require_size("width", map->width, err));
    GW_TRY(gw_require_matrix("x", map->x, map->gated ? 2 * map->width : map->width, err));
    GW_TRY(gw_require_matrix("y", map->y, map->width, err));
    if (map->projection) {
        if (map->activation != GW_IDENTITY || map->gated)
            return GW_FAIL(err, GW_INVALID, "a projected addend takes no activation and no gate");
        GW_TRY(gw_require_size("addend_width", map->addend_width, err));
        return gw_require_matrix("addend", map->addend, map->addend_width, err);
    }
    if (map->addend.data)
        GW_TRY(gw_require_matrix("addend", map->addend, map->width, err));
    return gw_require_activation(map->activation, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_elementwise_problem *map = &problem->elementwise;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " %s to %s", map->rows, map->width, gw_dtype_name(map->x.dtype),
                   gw_dtype_name(map->y.dtype));
    if (map->activation != GW_IDENTITY)
        gw_text_append(text, size, ", %s", gw_activation_name(map->activation));
    if (map->gated)
        gw_text_append(text, size, ", gated");
    if (map->addend.data)
        gw_text_append(text, size, map->projection ? ", add a projection" : ", add");
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_elementwise_cuda), NULL, NULL},
    {"cpu_plain", gw_needs_cpu, gw_elementwise_cpu_plain, NULL, NULL},
    {0},
};

const gw_op gw_elementwise_op = {"elementwise", validate, describe, kernels};
