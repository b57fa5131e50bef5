#include "calls/context.h"
#include "calls/views.h"

#include <inttypes.h>

static const gw_attention_merge_desc default_desc = {.size = sizeof default_desc, .dtype = GW_F16};

void gw_attention_merge_desc_init(gw_attention_merge_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &default_desc, sizeof default_desc);
}

/* `lse` may be NULL. */
static gw_status pose_part(const gw_view *out, const gw_view *lse, const int64_t shape[4], gw_attention_part *part,
                           gw_error *err)
{
    GW_TRY(gw_view_require_shape("out", out, shape, err));
    GW_TRY(gw_view_heads("out", out, &part->out, err));
    if (!lse)
        return GW_OK;
    GW_TRY(gw_view_require_shape("lse", lse, (int64_t[]){shape[0], shape[1], shape[2], 1}, err));
    return gw_view_heads("lse", lse, &part->lse, err);
}

static gw_status pose(const gw_attention_merge_desc *desc, gw_merge_problem *p, gw_error *err)
{
    if (desc->part_count < 1 || desc->part_count > GW_MAX_MERGED_PARTS || !desc->part_outs || !desc->part_lses)
        return GW_FAIL(err, GW_INVALID, "a merge needs the outs and lses of 1 to %d parts, and part_count is %" PRId64,
                       GW_MAX_MERGED_PARTS, desc->part_count);
    if (desc->reserved)
        return GW_FAIL(err, GW_UNSUPPORTED, "gw_attention_merge_desc sets a reserved field");
    const int64_t *shape = desc->out.shape;
    *p = (gw_merge_problem){.sequences = shape[GW_VIEW_BATCH],
                            .rows = shape[GW_VIEW_TOKENS],
                            .heads = (int32_t)shape[GW_VIEW_HEADS],
                            .value_size = (int32_t)shape[GW_VIEW_CHANNELS],
                            .part_count = (int32_t)desc->part_count,
                            .merged.dtype = desc->dtype};
    GW_TRY(pose_part(&desc->out, desc->lse.data ? &desc->lse : NULL, shape, &p->merged, err));
    for (int32_t i = 0; i < p->part_count; i++) {
        p->parts[i].dtype = desc->part_dtypes ? desc->part_dtypes[i] : desc->dtype;
        if (pose_part(&desc->part_outs[i], &desc->part_lses[i], shape, &p->parts[i], err) != GW_OK) {
            gw_error_prefix(err, "part %d", i);
            return GW_INVALID;
        }
    }
    return GW_OK;
}

gw_status gw_attention_merge(gw_context *context, const gw_attention_merge_desc *desc, gw_error *err)
{
    if (!context)
        return GW_FAIL(err, GW_INVALID, "gw_attention_merge() needs a context");
    gw_attention_merge_desc own = default_desc;
    gw_problem problem;
    gw_choice choice;
    GW_TRY(gw_desc_read(&own, sizeof own, desc, "gw_attention_merge_desc", err));
    GW_TRY(pose(&own, &problem.merge, err));
    if (problem.merge.sequences == 0 || problem.merge.rows == 0 || problem.merge.heads == 0)
        return GW_OK;
    GW_TRY(gw_op_choose(&gw_merge_op, &context->device, &problem, &choice, err));
    return gw_context_launch(context, own.stream, &choice, &problem, NULL, 0, err);
}
