/* A GEMM plan, as the files that build, run and store it see it. */
#pragma once

#include "calls/context.h"

/* What runs for the sizes above the previous step's m, up to this one's. */
typedef struct gw_gemm_step {
    int32_t m;
    gw_choice choice;
    float microseconds; /* 0 unless it is tuned */
} gw_gemm_step;

struct gw_gemm_plan {
    gw_context *context;
    gw_gemm_key asked; /* by the descriptor, at the largest m */
    gw_gemm_key key;   /* the same with the environment's ratios, and the alignment of packed operands */
    gw_problem problem;
    int32_t min_m;
    size_t workspace_bytes;
    int32_t step_count;
    gw_gemm_step steps[];
};

/* With the choices of the estimates. */
gw_status gw_gemm_plan_make(gw_context *context, const gw_gemm_key *asked, int64_t min_m, gw_gemm_plan **out,
                            gw_error *err);

gw_gemm_key gw_gemm_step_key(const gw_gemm_plan *plan, const gw_gemm_step *step);

/* Gives each step its tactic from the table, if that has one that needs no more than this workspace. */
void gw_gemm_plan_adopt(gw_gemm_plan *plan, const gw_tactics *tactics, size_t workspace_bytes);
