/* Lists the GEMMs that a graph runs, for the tuner. */
#pragma once

#include "ops/tuner.h"
#include "plan/graph.h"

/* GEMMs that follow one another in every layer, or one that runs only once. */
typedef struct gw_gemm_group {
    gw_gemm_key keys[GW_MOST_TUNED_TOGETHER];
    int count;
} gw_gemm_group;

/* No key is in it twice. A zeroed list is empty. */
typedef struct gw_gemm_list {
    gw_gemm_group *groups;
    size_t count, capacity;
    gw_tactics listed; /* keys alone */
} gw_gemm_list;

/* Adds those of a batch of this size and, for GW_NEXT_TOKEN_LOGITS, of its search. */
gw_status gw_gemm_list_add(gw_gemm_list *list, const gw_graph *graph, gw_output output, int64_t sequences,
                           int64_t tokens, int64_t beams, gw_error *err);
void gw_gemm_list_release(gw_gemm_list *list);
