#include "plan/tune.h"

#include "base/memory.h"
#include "plan/plan.h"

typedef struct listing {
    gw_gemm_list *list;
    int64_t beams;
} listing;

static gw_gemm_key key_of(const listing *l, const gw_plan *plan, const gw_launch *launch)
{
    gw_gemm_key key = gw_gemm_key_of(&launch->call.problem.gemm);
    /* The plan's own search is greedy. */
    if (launch->loops)
        key.m = gw_gemm_bucket(plan->bucket.sequences * l->beams);
    return key;
}

static bool repeats(const listing *l, const gw_plan *plan, const gw_launch *launch, const gw_gemm_key *key)
{
    for (const gw_launch *later = launch + 1; later < plan->launches + plan->launch_count; later++) {
        if (later->op != &gw_gemm_op)
            continue;
        const gw_gemm_key other = key_of(l, plan, later);
        if (gw_compare_keys(key, &other) == 0)
            return true;
    }
    return false;
}

static gw_status close_group(gw_gemm_list *list, gw_gemm_group *group, gw_error *err)
{
    if (group->count == 0)
        return GW_OK;
    if (!gw_reserve((void *)&list->groups, &list->capacity, list->count + 1, sizeof *list->groups))
        return GW_OUT_OF_MEMORY(err);
    list->groups[list->count++] = *group;
    group->count = 0;
    return GW_OK;
}

static gw_status add_plan(void *context, const gw_plan *plan, gw_error *err)
{
    const listing *l = context;
    gw_gemm_group layer = {0};
    for (const gw_launch *launch = plan->launches; launch < plan->launches + plan->launch_count; launch++) {
        if (launch->op != &gw_gemm_op)
            continue;
        const gw_gemm_key key = key_of(l, plan, launch);
        if (gw_tactics_find(&l->list->listed, &key))
            continue;
        GW_TRY(gw_tactics_put(&l->list->listed, &(gw_tuned){.key = key}, err));
        if (!repeats(l, plan, launch, &key)) {
            GW_TRY(close_group(l->list, &(gw_gemm_group){{key}, 1}, err));
            continue;
        }
        if (layer.count == GW_MOST_TUNED_TOGETHER || layer.keys[0].m != key.m)
            GW_TRY(close_group(l->list, &layer, err));
        layer.keys[layer.count++] = key;
    }
    return close_group(l->list, &layer, err);
}

gw_status gw_gemm_list_add(gw_gemm_list *list, const gw_graph *graph, gw_output output, int64_t sequences,
                           int64_t tokens, int64_t beams, gw_error *err)
{
    return gw_graph_visit_plans(graph, output, sequences, tokens, add_plan, &(listing){list, beams}, err);
}

void gw_gemm_list_release(gw_gemm_list *list)
{
    gw_free(list->groups);
    gw_tactics_release(&list->listed);
    *list = (gw_gemm_list){0};
}
