/* The rule by which attention's partial results are merged, for both processors. */
#pragma once

#include "problem/attention.h"

typedef struct gw_merged_row {
    int64_t sequence, row, head;
    float shares[GW_MAX_MERGED_PARTS]; /* a part whose share is 0 must not be read */
    float lse;
} gw_merged_row;

GW_INLINE int64_t gw_merged_rows(const gw_merge_problem *p)
{
    return p->sequences * p->rows * p->heads;
}

GW_INLINE int64_t gw_merged_index(const gw_heads *heads, const gw_merged_row *at)
{
    return gw_head_index(heads, at->sequence, at->row, at->head);
}

/* The loops have constant bounds, so that a GPU keeps the shares in registers. */
GW_INLINE gw_merged_row gw_weigh_parts(const gw_merge_problem *p, int64_t number)
{
    gw_merged_row at = {number / p->heads / p->rows, number / p->heads % p->rows, number % p->heads, {0}, -INFINITY};
    float total = 0;
    for (int i = 0; i < GW_MAX_MERGED_PARTS; i++) {
        const gw_heads *lse = &p->parts[i].lse;
        const float value = i < p->part_count ? ((const float *)lse->data)[gw_merged_index(lse, &at)] : INFINITY;
        at.shares[i] = value == INFINITY ? -INFINITY : value;
        at.lse = fmaxf(at.lse, at.shares[i]);
    }
    for (int i = 0; i < GW_MAX_MERGED_PARTS; i++)
        total += at.shares[i] = at.shares[i] == -INFINITY ? 0 : expf(at.shares[i] - at.lse);
    if (total == 0)
        return at;
    for (int i = 0; i < GW_MAX_MERGED_PARTS; i++)
        at.shares[i] /= total;
    at.lse += logf(total);
    return at;
}
