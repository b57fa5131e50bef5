#include "problem/merge.h"

#include "cpu/attention_results.h"
#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

enum { CHUNK = 256 };

static void *channels_of(const gw_attention_part *part, const gw_merged_row *at, int64_t first)
{
    return gw_element_at(part->out.data, part->dtype, gw_merged_index(&part->out, at) + first);
}

static void merge_row(const gw_call *call, int64_t item, float *scratch)
{
    (void)scratch;
    const gw_merge_problem *p = &call->problem.merge;
    const gw_merged_row at = gw_weigh_parts(p, item);
    for (int64_t first = 0; first < p->value_size; first += CHUNK) {
        const int64_t count = gw_min(CHUNK, p->value_size - first);
        float sums[CHUNK], values[CHUNK];
        gw_row_fill(sums, 0, count);
        for (int i = 0; i < p->part_count; i++) {
            if (at.shares[i] == 0)
                continue;
            gw_widen(values, channels_of(&p->parts[i], &at, first), p->parts[i].dtype, (size_t)count);
            gw_row_add(sums, at.shares[i], values, count);
        }
        gw_narrow(channels_of(&p->merged, &at, first), p->merged.dtype, sums, (size_t)count);
    }
    if (p->merged.lse.data)
        ((float *)p->merged.lse.data)[gw_merged_index(&p->merged.lse, &at)] = at.lse;
}

gw_status gw_merge_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_merge_problem *p = &call->problem.merge;
    gw_run_items(stream, call, (gw_items){merge_row, gw_merged_rows(p), (int64_t)p->part_count * p->value_size, 0});
    return GW_OK;
}
