/* Runs GEMM plans. */
#include "calls/gemm_plan.h"

#include <inttypes.h>
#include <stdio.h>

static const gw_gemm_args default_args = {.size = sizeof default_args,
                                          .x_stride = GW_PACKED,
                                          .w_stride = GW_PACKED,
                                          .y_stride = GW_PACKED,
                                          .residual_stride = GW_PACKED,
                                          .alpha = 1};

void gw_gemm_args_init(gw_gemm_args *args, size_t size)
{
    gw_desc_write(args, size, &default_args, sizeof default_args);
}

static gw_status read_args(const gw_gemm_plan *plan, const gw_gemm_args *given, gw_gemm_args *args, gw_error *err)
{
    if (!plan || !given)
        return GW_FAIL(err, GW_INVALID, "a GEMM needs a plan and its arguments");
    *args = default_args;
    GW_TRY(gw_desc_read(args, sizeof *args, given, "gw_gemm_args", err));
    if (args->m != 0 && (args->m < plan->min_m || args->m > plan->key.m))
        return GW_FAIL(err, GW_INVALID, "m is %" PRId64 ", and the plan is for %d to %d", args->m, plan->min_m,
                       plan->key.m);
    return GW_OK;
}

static gw_status require_as_planned(const char *name, const void *given, bool planned, gw_dtype dtype, gw_error *err)
{
    if (!given == planned)
        return GW_FAIL(err, GW_INVALID, given ? "%s is given, but the plan's descriptor has none" : "%s is missing",
                       name);
    return gw_require_aligned(name, given, dtype, err);
}

static gw_status check_operands(const gw_gemm_key *key, const gw_gemm_args *args, gw_error *err)
{
    GW_TRY(require_as_planned("x", args->x, true, (gw_dtype)key->x_dtype, err));
    GW_TRY(require_as_planned("w", args->w, true, (gw_dtype)key->w_dtype, err));
    GW_TRY(require_as_planned("y", args->y, true, (gw_dtype)key->y_dtype, err));
    GW_TRY(require_as_planned("residual", args->residual, key->residual, (gw_dtype)key->y_dtype, err));
    GW_TRY(require_as_planned("x_scale", args->x_scale, key->x_scaling, GW_F32, err));
    GW_TRY(require_as_planned("w_scale", args->w_scale, key->w_scaling, GW_F32, err));
    GW_TRY(require_as_planned("bias", args->bias, key->bias, GW_F32, err));
    if (args->y == args->x || args->y == args->w || args->y == args->residual)
        return GW_FAIL(err, GW_INVALID, "y is also an input, and must have memory of its own");
    return GW_OK;
}

/* Without data, the plan's stand-in stays. */
static void place_matrix(gw_matrix *matrix, const void *data, int64_t stride)
{
    if (data && matrix->data)
        matrix->data = (void *)data;
    if (stride != GW_PACKED)
        matrix->stride = stride;
}

static void place_vector(const float **vector, const float *data)
{
    if (data && *vector)
        *vector = data;
}

static const gw_gemm_step *step_for(const gw_gemm_plan *plan, int64_t m)
{
    const gw_gemm_step *step = plan->steps;
    while (step->m < m)
        step++;
    return step;
}

/* The plan's choices are for packed operands in aligned memory. Others get one of their own, which is not tuned. */
static gw_status pose(const gw_gemm_plan *plan, const gw_gemm_args *args, gw_problem *problem, gw_gemm_step *out,
                      gw_error *err)
{
    const gw_device *device = &plan->context->device;
    gw_gemm_problem *gemm = &problem->gemm;
    *problem = plan->problem;
    gemm->m = args->m;
    gemm->alpha = (gw_setting){args->alpha != 1, (float)args->alpha};
    place_matrix(&gemm->x, args->x, args->x_stride);
    place_matrix(&gemm->w, args->w, args->w_stride);
    place_matrix(&gemm->y, args->y, args->y_stride);
    place_matrix(&gemm->residual, args->residual, args->residual_stride);
    place_vector(&gemm->x_scale.values, args->x_scale);
    place_vector(&gemm->w_scale.values, args->w_scale);
    place_vector(&gemm->bias, args->bias);
    GW_TRY(gw_gemm_op.validate(problem, err));

    const gw_gemm_step *step = step_for(plan, args->m);
    out->microseconds = 0;
    if (gw_gemm_unaligned(gemm) != plan->key.unaligned || gw_kernel_declines(step->choice.kernel, device, problem))
        return gw_op_choose_within(&gw_gemm_op, device, problem, plan->key.kernel[0] ? plan->key.kernel : NULL,
                                   plan->workspace_bytes, &out->choice, err);
    out->choice = gw_choice_of(step->choice.kernel, step->choice.tactic, device, problem);
    out->microseconds = step->microseconds;
    return GW_OK;
}

gw_status gw_gemm(const gw_gemm_plan *plan, const gw_gemm_args *args, gw_error *err)
{
    gw_gemm_args own;
    gw_problem problem;
    gw_gemm_step step;
    GW_TRY(read_args(plan, args, &own, err));
    if (own.m == 0)
        return GW_OK;
    GW_TRY(check_operands(&plan->key, &own, err));
    GW_TRY(pose(plan, &own, &problem, &step, err));
    return gw_context_launch(plan->context, own.stream, &step.choice, &problem, own.workspace, own.workspace_bytes,
                             err);
}

gw_status gw_gemm_explain(const gw_gemm_plan *plan, const gw_gemm_args *args, gw_gemm_kernel_info *info, gw_error *err)
{
    if (!info || info->size < sizeof info->size)
        return GW_FAIL(err, GW_INVALID, "gw_gemm_explain() needs a gw_gemm_kernel_info whose size field is set");
    gw_gemm_args own;
    gw_problem problem;
    gw_gemm_step step;
    GW_TRY(read_args(plan, args, &own, err));
    GW_TRY(pose(plan, &own, &problem, &step, err));
    gw_gemm_kernel_info ours = {.microseconds = step.microseconds};
    (void)snprintf(ours.kernel, sizeof ours.kernel, "%s", step.choice.kernel->name);
    gw_tactic_describe(step.choice.tactic, ours.tactic, sizeof ours.tactic);
    gw_desc_write(info, info->size, &ours, sizeof ours);
    return GW_OK;
}
