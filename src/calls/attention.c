/* The public attention call, and its selector. */
#include "ops/attention.h"
#include "base/gpu_kinds.h"
#include "calls/attention_desc.h"
#include "calls/context.h"

#include <stdio.h>

static bool has_queries(const gw_attention_problem *p)
{
    return p->sequences > 0 && p->queries.rows > 0 && p->heads > 0;
}

static gw_status choose(const gw_op *op, const gw_device *device, const gw_attention_desc *desc,
                        const gw_problem *problem, gw_choice *out, gw_error *err)
{
    *out = (gw_choice){0};
    return has_queries(&problem->attention) ? gw_attention_choose(op, device, problem, desc->kernel, out, err) : GW_OK;
}

/* The maximum logits, which kernels only raise; and a padded lse, if there are no queries and so no kernel. */
static gw_status start_statistics(gw_context *context, void *stream, const gw_attention_problem *p, gw_error *err)
{
    const bool lse_is_left = p->padded_lse_rows && !has_queries(p);
    if (!p->max_logits && !lse_is_left)
        return GW_OK;
    gw_visit visit;
    GW_TRY(gw_context_enter(context, stream, &visit, err));
    gw_call call = {.problem.attention = *p};
    call.problem.attention.padded_lse_rows = lse_is_left ? p->padded_lse_rows : 0;
    const gw_status status = gw_attention_start_statistics(&visit.stream, &call, err);
    gw_context_leave(context, &visit);
    return status;
}

gw_status gw_attention(gw_context *context, const gw_attention_desc *desc, gw_error *err)
{
    if (!context)
        return GW_FAIL(err, GW_INVALID, "gw_attention() needs a context");
    gw_attention_desc own;
    gw_problem problem;
    gw_choice choice;
    GW_TRY(gw_attention_pose(desc, &own, &problem.attention, err));
    GW_TRY(choose(&gw_attention_op, &context->device, &own, &problem, &choice, err));
    GW_TRY(start_statistics(context, own.stream, &problem.attention, err));
    if (!choice.kernel)
        return GW_OK;
    return gw_context_launch(context, own.stream, &choice, &problem, own.workspace, own.workspace_bytes, err);
}

static gw_status select_in(const gw_op *op, const gw_device *device, const gw_attention_desc *desc,
                           gw_attention_choice *answer, gw_error *err)
{
    gw_attention_desc own;
    gw_problem problem;
    gw_choice choice;
    GW_TRY(gw_attention_pose(desc, &own, &problem.attention, err));
    const gw_status status = choose(op, device, &own, &problem, &choice, err);
    if (!choice.kernel && status != GW_UNSUPPORTED)
        return status;
    for (const gw_kernel *row = op->kernels; row->name && answer->row_count < GW_MAX_KERNEL_ROWS; row++)
        answer->rows[answer->row_count++] = (gw_kernel_row){row->name, gw_kernel_declines(row, device, &problem)};
    if (choice.kernel) {
        (void)snprintf(answer->kernel, sizeof answer->kernel, "%s", choice.kernel->name);
        gw_tactic_describe(choice.tactic, answer->tactic, sizeof answer->tactic);
        answer->workspace_bytes = choice.workspace_bytes;
    }
    return status;
}

static gw_status answer_for(const gw_op *op, const gw_device *device, const gw_attention_desc *desc,
                            gw_attention_choice *choice, gw_error *err)
{
    if (!choice || choice->size < sizeof choice->size)
        return GW_FAIL(err, GW_INVALID, "the selector needs a gw_attention_choice whose size field is set");
    gw_attention_choice answer = {0};
    const gw_status status = select_in(op, device, desc, &answer, err);
    gw_desc_write(choice, choice->size, &answer, sizeof answer);
    return status;
}

gw_status gw_attention_select(const gw_context *context, const gw_attention_desc *desc, gw_attention_choice *choice,
                              gw_error *err)
{
    if (!context)
        return GW_FAIL(err, GW_INVALID, "gw_attention_select() needs a context");
    return answer_for(&gw_attention_op, &context->device, desc, choice, err);
}

gw_status gw_attention_select_for(const gw_device_info *gpu, const gw_attention_desc *desc, gw_attention_choice *choice,
                                  gw_error *err)
{
    if (!gpu || gpu->size < sizeof *gpu || gpu->processors < 0)
        return GW_FAIL(err, GW_INVALID,
                       "gw_attention_select_for() needs a gw_device_info with its size field set, "
                       "and no negative count of processors");
    gw_device device;
    GW_TRY(gw_typical_gpu(gpu->compute_capability, &device, err));
    if (gpu->processors)
        device.processors = gpu->processors;

    /* Nothing is run, so where the build has no GPU kernels, any function may stand for them. */
    gw_kernel rows[GW_MAX_KERNEL_ROWS + 1] = {{0}};
    gw_op op = gw_attention_op;
    for (int i = 0; i < GW_MAX_KERNEL_ROWS && op.kernels[i].name; i++) {
        rows[i] = op.kernels[i];
        if (!GW_WITH_CUDA)
            rows[i].run = gw_attention_start_statistics;
    }
    op.kernels = rows;
    return answer_for(&op, &device, desc, choice, err);
}
