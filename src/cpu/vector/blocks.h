/* The vector kernels' block sizes and workspaces. They suit every instruction set and use none, so that a workspace
 * can be sized on a processor that could not run the kernel. */
#pragma once

#include "cpu/tasks.h"

enum {
    GW_QUAD = 4,                /* steps along k that lie together in a packed row, and that the inner loop unrolls */
    GW_TALLEST_TILE = 12,       /* every tile's height divides this */
    GW_WIDEST_TILE = 32,        /* and its width this */
    GW_DEPTH_BLOCK = 256,       /* this much of a tile's weights stays in L1 while the rows pass */
    GW_ROW_BLOCK = 192,         /* this many rows of that depth stay in L2 while the columns pass */
    GW_COLUMN_BLOCK = 96,       /* beside their partial sums for this many columns */
    GW_PACKED_FLOATS = 1 << 20, /* of x at a time, to stay in L3 and to bound the workspace */
    GW_FEW_ROWS = 10,           /* up to this many, dot products beat transposing weights that lie in rows */
    GW_QUERY_BLOCK = 128,       /* queries that share one copy of the keys and values */
    GW_KEY_BLOCK = 144          /* keys between two updates of the softmax; a tile's scores for them stay in L1 */
};

/* The rows of x that a GEMM packs and multiplies before it goes on to the next. */
GW_INLINE int64_t gw_gemm_pass_rows(const gw_gemm_problem *gemm)
{
    int64_t fitting = gw_round_up(gw_ceil_div(GW_PACKED_FLOATS, gemm->k), GW_ROW_BLOCK);
    return gw_min(fitting, gw_round_up(gemm->m, GW_TALLEST_TILE));
}

/* What a row's sums are multiplied by, and the norm of its residual. */
typedef struct gw_row_factors {
    float product, residual_mean, residual_scale;
} gw_row_factors;

/* A GEMM's workspace is the packed rows, their factors, and then each thread's partial sums and widened strip. */
GW_INLINE int64_t gw_gemm_packed_floats(const gw_gemm_problem *gemm)
{
    return gw_scratch_stride(gw_gemm_pass_rows(gemm) * gw_round_up(gemm->k, GW_WIDEST_TILE));
}

GW_INLINE int64_t gw_gemm_shared_floats(const gw_gemm_problem *gemm)
{
    const int64_t factors = gw_gemm_pass_rows(gemm) * (int64_t)(sizeof(gw_row_factors) / sizeof(float));
    return gw_gemm_packed_floats(gemm) + gw_scratch_stride(factors);
}

GW_INLINE int64_t gw_gemm_partial_floats(const gw_gemm_problem *gemm)
{
    return gw_min(gw_gemm_pass_rows(gemm), GW_ROW_BLOCK) * GW_COLUMN_BLOCK;
}

GW_INLINE int64_t gw_gemm_thread_floats(const gw_gemm_problem *gemm)
{
    return gw_gemm_partial_floats(gemm) + (gemm->w_layout == GW_WEIGHT_ROWS ? GW_DEPTH_BLOCK * GW_WIDEST_TILE : 0);
}

/* Where the parts of one thread's workspace for attention begin, in floats. */
typedef struct gw_attention_scratch {
    int64_t queries, results, highest, total, keys, values, scores, end;
    int64_t value_stride;
} gw_attention_scratch;

gw_attention_scratch gw_attention_scratch_layout(int64_t head_size, int64_t value_size);
