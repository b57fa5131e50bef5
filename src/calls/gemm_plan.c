/* Builds and profiles GEMM plans. */
#include "calls/gemm_plan.h"

#include "base/memory.h"
#include "ops/rows.h"
#include "ops/tuner.h"

#include <inttypes.h>
#include <stdio.h>

static const gw_gemm_desc default_desc = {.size = sizeof default_desc,
                                          .min_m = 1,
                                          .max_m = 64,
                                          .x_dtype = GW_E4M3,
                                          .w_dtype = GW_E4M3,
                                          .overlap_ratio = GW_RATIO_AUTO,
                                          .prefetch_ratio = GW_RATIO_AUTO};

void gw_gemm_desc_init(gw_gemm_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &default_desc, sizeof default_desc);
}

static gw_status require_scaling(const char *name, gw_scaling scaling, gw_error *err)
{
    if ((unsigned)scaling > GW_SCALE_ROW)
        return GW_FAIL(err, GW_INVALID, "%s is %d, which is no gw_scaling", name, (int)scaling);
    return GW_OK;
}

static gw_status key_of_desc(const gw_gemm_desc *desc, gw_gemm_key *out, gw_error *err)
{
    GW_TRY(gw_require_size("n", desc->n, err));
    GW_TRY(gw_require_size("k", desc->k, err));
    GW_TRY(gw_require_size("max_m", desc->max_m, err));
    GW_TRY(require_scaling("x_scaling", desc->x_scaling, err));
    GW_TRY(require_scaling("w_scaling", desc->w_scaling, err));
    if (desc->kernel && !desc->kernel[0])
        return GW_FAIL(err, GW_INVALID, "kernel is empty, and must be a kernel's name or absent");
    const gw_dtype usual_y = desc->x_dtype == GW_E4M3 ? GW_F16 : desc->x_dtype;
    *out = (gw_gemm_key){.m = (int32_t)desc->max_m,
                         .n = (int32_t)desc->n,
                         .k = (int32_t)desc->k,
                         .x_dtype = (int32_t)desc->x_dtype,
                         .w_dtype = (int32_t)desc->w_dtype,
                         .y_dtype = (int32_t)(desc->y_dtype ? desc->y_dtype : usual_y),
                         .x_scaling = (int32_t)desc->x_scaling,
                         .w_scaling = (int32_t)desc->w_scaling,
                         .activation = (int32_t)desc->activation,
                         .bias = desc->has_bias != 0,
                         .residual = desc->has_residual != 0,
                         .fast_accumulation = desc->fast_accumulation != 0,
                         .constant_weights = desc->constant_weights != 0,
                         .overlap_ratio = desc->overlap_ratio,
                         .prefetch_ratio = desc->prefetch_ratio};
    (void)snprintf(out->kernel, sizeof out->kernel, "%s", desc->kernel ? desc->kernel : "");
    GW_TRY(gw_settle_ratio("overlap_ratio", &out->overlap_ratio, err));
    return gw_settle_ratio("prefetch_ratio", &out->prefetch_ratio, err);
}

void gw_gemm_plan_describe(const gw_gemm_plan *plan, gw_gemm_desc *desc)
{
    if (!plan || !desc)
        return;
    const gw_gemm_key *key = &plan->asked;
    const gw_gemm_desc ours = {.n = key->n,
                               .k = key->k,
                               .min_m = plan->min_m,
                               .max_m = key->m,
                               .x_dtype = (gw_dtype)key->x_dtype,
                               .w_dtype = (gw_dtype)key->w_dtype,
                               .y_dtype = (gw_dtype)key->y_dtype,
                               .x_scaling = (gw_scaling)key->x_scaling,
                               .w_scaling = (gw_scaling)key->w_scaling,
                               .activation = (gw_activation)key->activation,
                               .has_bias = key->bias,
                               .has_residual = key->residual,
                               .fast_accumulation = key->fast_accumulation,
                               .constant_weights = key->constant_weights,
                               .overlap_ratio = key->overlap_ratio,
                               .prefetch_ratio = key->prefetch_ratio,
                               .kernel = key->kernel[0] ? key->kernel : NULL};
    gw_desc_write(desc, desc->size, &ours, sizeof ours);
}

static gw_status complete_key(gw_gemm_plan *plan, gw_error *err)
{
    gw_gemm_key *key = &plan->key;
    gw_ratios environment;
    GW_TRY(gw_environment_ratios(&environment, err));
    *key = plan->asked;
    if (key->overlap_ratio == GW_RATIO_AUTO)
        key->overlap_ratio = environment.overlap;
    if (key->prefetch_ratio == GW_RATIO_AUTO)
        key->prefetch_ratio = environment.prefetch;
    plan->problem = gw_gemm_of_key(key);
    gw_gemm_problem *gemm = &plan->problem.gemm;
    gemm->x.stride = gemm->w.stride = key->k;
    gemm->y.stride = gemm->residual.stride = key->n;
    key->unaligned = gw_gemm_unaligned(gemm);
    return GW_OK;
}

static gw_status choose_steps(gw_gemm_plan *plan, gw_error *err)
{
    int64_t least = plan->min_m;
    for (gw_gemm_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        gw_gemm_key key = plan->key;
        key.m = step->m = (int32_t)gw_min(gw_gemm_bucket(least), plan->key.m);
        GW_TRY(gw_gemm_key_choose(&key, &plan->context->device, &step->choice, err));
        plan->workspace_bytes = (size_t)gw_max((int64_t)plan->workspace_bytes, (int64_t)step->choice.workspace_bytes);
        least = (int64_t)step->m + 1;
    }
    return GW_OK;
}

gw_status gw_gemm_plan_make(gw_context *context, const gw_gemm_key *asked, int64_t min_m, gw_gemm_plan **out,
                            gw_error *err)
{
    if (min_m < 1 || min_m > asked->m)
        return GW_FAIL(err, GW_INVALID, "min_m is %" PRId64 ", but must be from 1 to max_m, which is %d", min_m,
                       asked->m);
    if (asked->fast_accumulation && asked->x_dtype != GW_E4M3)
        return GW_FAIL(err, GW_INVALID, "fast_accumulation applies only where x is e4m3");
    int32_t steps = 0;
    for (int64_t least = min_m; least <= asked->m; least = (int64_t)gw_gemm_bucket(least) + 1)
        steps++;
    gw_gemm_plan *plan = gw_alloc(1, sizeof *plan + (size_t)steps * sizeof *plan->steps);
    if (!plan)
        return GW_OUT_OF_MEMORY(err);
    plan->context = context;
    plan->asked = *asked;
    plan->min_m = (int32_t)min_m;
    plan->step_count = steps;
    gw_status status = complete_key(plan, err);
    if (status == GW_OK)
        status = choose_steps(plan, err);
    if (status == GW_OK)
        *out = plan;
    else
        gw_gemm_plan_destroy(plan);
    return status;
}

gw_gemm_key gw_gemm_step_key(const gw_gemm_plan *plan, const gw_gemm_step *step)
{
    gw_gemm_key key = plan->key;
    key.m = gw_gemm_bucket(step->m);
    return key;
}

void gw_gemm_plan_adopt(gw_gemm_plan *plan, const gw_tactics *tactics, size_t workspace_bytes)
{
    gw_problem problem = plan->problem;
    for (gw_gemm_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const gw_gemm_key key = gw_gemm_step_key(plan, step);
        gw_tuned tuned;
        if (!gw_tactics_recall(tactics, &key, &tuned))
            continue;
        problem.gemm.m = step->m;
        const gw_choice choice = gw_choice_of(tuned.kernel, tuned.tactic, &plan->context->device, &problem);
        if (choice.workspace_bytes > workspace_bytes)
            continue;
        *step = (gw_gemm_step){step->m, choice, tuned.microseconds};
        plan->workspace_bytes = (size_t)gw_max((int64_t)plan->workspace_bytes, (int64_t)choice.workspace_bytes);
    }
}

gw_status gw_gemm_plan_create(gw_context *context, const gw_gemm_desc *desc, gw_gemm_plan **out, gw_error *err)
{
    if (out)
        *out = NULL;
    if (!context || !desc || !out)
        return GW_FAIL(err, GW_INVALID, "gw_gemm_plan_create() needs a context, a descriptor and a place for the plan");
    gw_gemm_desc settings = default_desc;
    gw_gemm_key asked;
    GW_TRY(gw_desc_read(&settings, sizeof settings, desc, "gw_gemm_desc", err));
    GW_TRY(key_of_desc(&settings, &asked, err));
    GW_TRY(gw_context_read_tactics(context, err));
    GW_TRY(gw_gemm_plan_make(context, &asked, settings.min_m, out, err));
    (void)pthread_mutex_lock(&context->lock);
    gw_gemm_plan_adopt(*out, &context->known, SIZE_MAX);
    (void)pthread_mutex_unlock(&context->lock);
    return GW_OK;
}

void gw_gemm_plan_destroy(gw_gemm_plan *plan)
{
    gw_free(plan);
}

size_t gw_gemm_plan_workspace(const gw_gemm_plan *plan)
{
    return plan ? plan->workspace_bytes : 0;
}

static gw_status profile_steps(const gw_gemm_plan *plan, const gw_stream *stream, const gw_tune_desc *desc,
                               gw_tactics *results, gw_error *err)
{
    for (int32_t i = 0; i < plan->step_count; i++) {
        const gw_gemm_key key = gw_gemm_step_key(plan, &plan->steps[i]);
        GW_TRY(gw_tune(&gw_gemm_op, stream, &key, 1, plan->workspace_bytes, desc, results, err));
        if (desc->progress)
            desc->progress(desc->user, i + 1, plan->step_count);
    }
    return GW_OK;
}

gw_status gw_gemm_plan_profile(gw_gemm_plan *plan, const gw_tune_desc *desc, gw_error *err)
{
    if (!plan)
        return GW_FAIL(err, GW_INVALID, "gw_gemm_plan_profile() needs a plan");
    gw_tune_desc settings;
    gw_stream stream;
    gw_tactics results = {0};
    GW_TRY(gw_tune_desc_read(desc, &settings, err));
    GW_TRY(gw_stream_create(&plan->context->device, &stream, err));
    const gw_status tuning = profile_steps(plan, &stream, &settings, &results, err);
    gw_stream_destroy(&stream);
    gw_gemm_plan_adopt(plan, &results, plan->workspace_bytes);
    const gw_status keeping = gw_context_keep_tactics(plan->context, &results, tuning == GW_OK ? err : NULL);
    gw_tactics_release(&results);
    return tuning == GW_OK ? keeping : tuning;
}
