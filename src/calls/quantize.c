#include "calls/context.h"

#include <godwit/quantize.h>

static const gw_quantize_desc default_desc = {.size = sizeof default_desc,
                                              .x_stride = GW_PACKED,
                                              .y_stride = GW_PACKED,
                                              .x_dtype = GW_F32,
                                              .scaling = GW_SCALE_TENSOR};

void gw_quantize_desc_init(gw_quantize_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &default_desc, sizeof default_desc);
}

typedef struct conversion {
    gw_quantize_desc desc;
    gw_problem problem;
    gw_choice choice; /* with no kernel, where there is nothing to convert */
} conversion;

static gw_status prepare(const gw_context *context, const gw_quantize_desc *given, conversion *out, gw_error *err)
{
    if (!context || !given)
        return GW_FAIL(err, GW_INVALID, "quantising needs a context and a descriptor");
    *out = (conversion){.desc = default_desc};
    const gw_quantize_desc *desc = &out->desc;
    GW_TRY(gw_desc_read(&out->desc, sizeof out->desc, given, "gw_quantize_desc", err));
    if (desc->scaling != GW_SCALE_TENSOR && desc->scaling != GW_SCALE_ROW)
        return GW_FAIL(err, GW_INVALID, "scaling is %d, but must be GW_SCALE_TENSOR or GW_SCALE_ROW",
                       (int)desc->scaling);
    if (gw_min(desc->rows, desc->width) == 0)
        return GW_OK;
    if (!desc->static_scales == !desc->dynamic_scales)
        return GW_FAIL(err, GW_INVALID, "give either static_scales or dynamic_scales");
    gw_quantize_problem *quantize = &out->problem.quantize;
    *quantize = (gw_quantize_problem){
        .rows = desc->rows,
        .width = desc->width,
        .x = {(void *)desc->x, desc->x_stride == GW_PACKED ? desc->width : desc->x_stride, desc->x_dtype},
        .y = {desc->y, desc->y_stride == GW_PACKED ? desc->width : desc->y_stride, GW_E4M3},
        .scales = desc->dynamic_scales ? desc->dynamic_scales : (float *)desc->static_scales,
        .each_row = desc->scaling == GW_SCALE_ROW,
        .dynamic = desc->dynamic_scales != NULL};
    GW_TRY(gw_op_choose(&gw_quantize_op, &context->device, &out->problem, &out->choice, err));
    GW_TRY(gw_require_aligned("x", desc->x, desc->x_dtype, err));
    return gw_require_aligned("the scales", quantize->scales, GW_F32, err);
}

gw_status gw_quantize_workspace(const gw_context *context, const gw_quantize_desc *desc, size_t *bytes, gw_error *err)
{
    if (!bytes)
        return GW_FAIL(err, GW_INVALID, "gw_quantize_workspace() needs a place for the size");
    conversion c;
    GW_TRY(prepare(context, desc, &c, err));
    *bytes = c.choice.workspace_bytes;
    return GW_OK;
}

gw_status gw_quantize(gw_context *context, const gw_quantize_desc *desc, gw_error *err)
{
    conversion c;
    GW_TRY(prepare(context, desc, &c, err));
    if (!c.choice.kernel)
        return GW_OK;
    return gw_context_launch(context, c.desc.stream, &c.choice, &c.problem, c.desc.workspace, c.desc.workspace_bytes,
                             err);
}
