/* Serialises and loads GEMM plans. */
#include "calls/gemm_plan.h"
#include "calls/tactic_json.h"

#include <string.h>

#define FORMAT "godwit-gemm-plan"

static gw_status add_tactics(json_object *document, const gw_gemm_plan *plan, gw_error *err)
{
    gw_tactics tactics = {0};
    gw_status status = GW_OK;
    for (const gw_gemm_step *step = plan->steps; step < plan->steps + plan->step_count && status == GW_OK; step++) {
        const gw_tuned tuned = {gw_gemm_step_key(plan, step), step->choice.kernel, step->choice.tactic,
                                step->microseconds};
        if (tuned.microseconds > 0)
            status = gw_tactics_put(&tactics, &tuned, err);
    }
    if (status == GW_OK && tactics.count)
        status = gw_document_set_tactics(document, &plan->context->device, &tactics, err);
    gw_tactics_release(&tactics);
    return status;
}

static gw_status copy_text(json_object *document, void *bytes, size_t capacity, size_t *size, gw_error *err)
{
    const char *text = gw_document_text(document, size);
    if (!text)
        return GW_OUT_OF_MEMORY(err);
    if (bytes && capacity < *size)
        return GW_FAIL(err, GW_INVALID, "the plan takes %zu bytes, and there is room for %zu", *size, capacity);
    if (bytes)
        memcpy(bytes, text, *size);
    return GW_OK;
}

gw_status gw_gemm_plan_serialize(const gw_gemm_plan *plan, void *bytes, size_t capacity, size_t *size, gw_error *err)
{
    if (!plan || !size)
        return GW_FAIL(err, GW_INVALID, "gw_gemm_plan_serialize() needs a plan, and a place for the size");
    json_object *document = gw_json_with(gw_document_create(FORMAT), "problem", gw_key_to_json(&plan->asked));
    document = gw_json_with(document, "min_m", json_object_new_int(plan->min_m));
    gw_status status = document ? add_tactics(document, plan, err) : GW_OUT_OF_MEMORY(err);
    if (status == GW_OK)
        status = copy_text(document, bytes, capacity, size, err);
    json_object_put(document);
    return status;
}

static gw_status make_plan(gw_context *context, const json_object *document, gw_gemm_plan **out, gw_error *err)
{
    json_object *problem = NULL;
    gw_gemm_key asked;
    gw_ratios environment;
    int64_t min_m = 0;
    GW_TRY(gw_json_get(document, "problem", GW_REQUIRED, json_type_object, &problem, err));
    GW_TRY(gw_key_from_json(problem, &asked, err));
    GW_TRY(gw_json_get_int(document, "min_m", GW_REQUIRED, 1, INT32_MAX, &min_m, err));
    if (asked.w_layout || asked.x_moments || asked.residual_moments || asked.y_moments || asked.unaligned)
        return GW_FAIL(err, GW_BAD_FILE, "its problem is none that a descriptor gives");
    /* With a sound environment, whatever else is invalid came from the bytes. */
    GW_TRY(gw_environment_ratios(&environment, err));
    const gw_status status = gw_gemm_plan_make(context, &asked, min_m, out, err);
    return status == GW_INVALID ? GW_BAD_FILE : status;
}

gw_status gw_gemm_plan_load(gw_context *context, const void *bytes, size_t size, gw_gemm_plan **out, gw_error *err)
{
    if (out)
        *out = NULL;
    if (!context || !bytes || !out)
        return GW_FAIL(err, GW_INVALID, "gw_gemm_plan_load() needs a context, bytes and a place for the plan");
    const gw_listener listener = {context->warning, context->user, "a serialised GEMM plan"};
    json_object *document;
    gw_tactics tactics = {0};
    gw_gemm_plan *plan = NULL;
    gw_status status = gw_document_parse(bytes, size, FORMAT, &document, err);
    if (status == GW_OK)
        status = make_plan(context, document, &plan, err);
    if (status == GW_OK)
        status = gw_document_get_tactics(document, &context->device, &listener, &tactics, err);
    if (status == GW_OK) {
        gw_gemm_plan_adopt(plan, &tactics, SIZE_MAX);
        *out = plan;
    } else {
        gw_error_prefix(err, "%s", listener.source);
        gw_gemm_plan_destroy(plan);
    }
    gw_tactics_release(&tactics);
    json_object_put(document);
    return status;
}
