/* An op is a check of its arguments and a table of kernels. Choosing a kernel is a pure function of the problem and
 * the device's description; it reads pointers only for their presence and alignment. */
#pragma once

#include "problem/problem.h"

enum { GW_MAX_TACTICS = 256 };

typedef struct gw_candidate {
    gw_tactic tactic;
    float microseconds; /* an estimate, comparable across the rows of one table */
} gw_candidate;

typedef struct gw_kernel {
    const char *name;
    /* NULL to accept the problem, or the first thing that stops it. */
    const char *(*declines)(const gw_device *device, const gw_problem *problem);
    /* NULL where this build leaves the kernel out. */
    gw_kernel_fn *run;
    /* Optional: lists every valid tactic for an accepted problem, at least one, and returns their number. */
    int (*tactics)(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
    /* Optional: the bytes of workspace that a call needs. */
    size_t (*workspace)(const gw_device *device, const gw_problem *problem);
} gw_kernel;

typedef struct gw_op {
    const char *name;
    gw_status (*validate)(const gw_problem *problem, gw_error *err);
    void (*describe)(const gw_problem *problem, char *text, size_t size);
    const gw_kernel *kernels; /* fastest first; ends with a NULL name */
} gw_op;

extern const gw_op gw_gemm_op, gw_attention_op, gw_norm_op, gw_embedding_op, gw_pool_op, gw_elementwise_op;
extern const gw_op gw_quantize_op;
extern const gw_op gw_search_op;
extern const gw_op gw_beam_attention_op, gw_merge_op;
extern const gw_op gw_log_mel_op, gw_unfold_op, gw_probability_op;

typedef struct gw_choice {
    const gw_kernel *kernel;
    gw_tactic tactic;
    size_t workspace_bytes;
} gw_choice;

/* Validates the problem, then takes the first row that accepts it; among accepting rows that list tactics, the lowest
 * estimate. With none, the reason holds every row's. */
gw_status gw_op_choose(const gw_op *op, const gw_device *device, const gw_problem *problem, gw_choice *out,
                       gw_error *err);

/* The same among the rows called `name` alone, or among all if that is NULL. */
gw_status gw_op_choose_named(const gw_op *op, const gw_device *device, const gw_problem *problem, const char *name,
                             gw_choice *out, gw_error *err);

/* The same, passing over rows that need more workspace, unless one is named. */
gw_status gw_op_choose_within(const gw_op *op, const gw_device *device, const gw_problem *problem, const char *name,
                              size_t workspace_bytes, gw_choice *out, gw_error *err);

/* NULL if the table has no such row. */
const gw_kernel *gw_op_find(const gw_op *op, const char *name);

/* An accepting row's tactics, with the ratios that a GEMM's problem sets. A row that lists none has one, of zeros,
 * whose estimate is infinite. */
int gw_op_candidates(const gw_op *op, const gw_kernel *kernel, const gw_device *device, const gw_problem *problem,
                     gw_candidate out[GW_MAX_TACTICS]);

gw_choice gw_choice_of(const gw_kernel *kernel, gw_tactic tactic, const gw_device *device, const gw_problem *problem);

static inline bool gw_tactic_overlaps(gw_tactic tactic)
{
    return tactic.overlap_ratio >= 0;
}

/* Runs a kernel on an entered stream, without overlap if its tactic forbids it. */
gw_status gw_kernel_launch(const gw_kernel *kernel, const gw_stream *stream, const gw_call *call, gw_error *err);

/* A row's own reason, or that this build lacks it, or NULL. */
const char *gw_kernel_declines(const gw_kernel *kernel, const gw_device *device, const gw_problem *problem);

/* "tile 128 x 192, cluster 2, 4 stages, overlap 0.5"; empty for a kernel with only one way. */
void gw_tactic_describe(gw_tactic tactic, char *text, size_t size);
