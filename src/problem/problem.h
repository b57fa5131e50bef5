/* What ops and kernels share: a struct of arguments for each op, whose comment defines it.
 *
 * Pointers are in the memory of the device that runs the kernel. Sums, softmax and norms are FP32 whatever the
 * operands' types. Outputs overlap no input.
 *
 * A problem's row count is its bucket's capacity. Where it has a `live_*` pointer that is not NULL, only that many
 * rows count: the others may hold NaN on input, and anything afterwards. */
#pragma once

#include "base/device.h"
#include "base/tensor.h"
#include "problem/search.h"

typedef enum gw_activation {
    GW_IDENTITY,
    GW_GELU, /* with erf */
    GW_GELU_TANH,
    GW_RELU,
    GW_SILU,
    GW_TANH,
    GW_SIGMOID
} gw_activation;

typedef enum gw_weight_layout {
    GW_WEIGHT_ROWS,  /* [n, k], as checkpoints store it */
    GW_WEIGHT_PANELS /* as gw_gemm_pack_weights() arranges it for the CPU's vector kernels */
} gw_weight_layout;

/* The sum and the sum of squares of each row of a matrix, left by the GEMM that wrote it, so that a layer norm needs
 * no kernel of its own. Each group of columns gives one part; the reader adds the parts in order. */
typedef struct gw_row_moments {
    const float *sums; /* [parts, m, 2]; NULL: absent */
    int32_t parts;
    float epsilon;
    bool about_zero; /* take the mean to be 0, as an RMS norm does */
} gw_row_moments;

/* y = activation(s (x w^T) + bias) + r, for x [m, k] and w [n, k].
 *
 * s  is 1, or with x_moments each row's 1 / sqrt(variance + epsilon). That completes a layer norm of x whose mean,
 *    gain and shift are folded into w and bias.
 * r  is 0, or the residual, or with residual_moments (residual - mean) / sqrt(variance + epsilon) * residual_gain.
 *    That norm's shift is folded into bias. */
typedef struct gw_gemm_problem {
    int64_t m, n, k;
    const int32_t *live_rows;
    gw_matrix x, w, y;
    gw_weight_layout w_layout;
    bool constant_weights; /* no earlier kernel writes w, bias or residual_gain, so they may be loaded early */
    const float *bias;     /* [n], or NULL */
    gw_activation activation;
    gw_matrix residual; /* [m, n] in y's type, or absent */
    gw_row_moments x_moments, residual_moments;
    const float *residual_gain; /* [n] */
    float *y_moments; /* NULL, or [parts, m, 2]: a part for every tile_n columns of the tactic, taken in FP32 */
} gw_gemm_problem;

/* [tokens, heads, head size] with contiguous channels. */
typedef struct gw_heads {
    void *data;
    int64_t token_stride, head_stride;
} gw_heads;

/* What a head adds to a score, by the key's position less the query's. Distances past the reach count as the reach. */
typedef struct gw_relative_bias {
    const float *values; /* [heads, 2 reach + 1], a constant; NULL: absent */
    int32_t reach;
} gw_relative_bias;

GW_INLINE float gw_relative_bias_at(gw_relative_bias bias, int64_t head, int64_t distance)
{
    return bias.values[head * (2 * bias.reach + 1) + bias.reach + gw_max(-bias.reach, gw_min(distance, bias.reach))];
}

/* out = softmax(scale q k^T + bias) v for each head of each packed sequence. Sequence b owns rows offsets[b] to
 * offsets[b + 1] - 1, and may own none. No result depends on another sequence's rows, or on those after the last. */
typedef struct gw_attention_problem {
    int64_t sequences, tokens;
    const int32_t *offsets; /* [sequences + 1] */
    bool constant_offsets;  /* no kernel that may still be running writes them, so they may be read early */
    int32_t heads, head_size;
    gw_dtype dtype;
    gw_heads q, k, v, out;
    float scale;
    bool causal; /* query i sees the keys up to i */
    gw_relative_bias bias;
} gw_attention_problem;

/* The keys and values that each beam has computed itself, which follow those that it shares. A beam that continues
 * another moves none of them: it finds each in the row of the beam that computed it. */
typedef struct gw_beam_cache {
    const int32_t *lengths; /* [inputs]: all of a beam's keys, the shared ones and the newest too; NULL: no cache */
    const uint8_t *slots;   /* [rows, slots_stride]: by position, which of the input's beams holds each earlier key */
    int64_t slots_stride;
    int64_t capacity;      /* positions */
    gw_heads k, v;         /* their tokens are numbered by gw_cache_entry() */
    gw_heads new_k, new_v; /* [rows]: attended to, and appended */
} gw_beam_cache;

/* Attention with one query a row, in which row r is beam r % beams of input r / beams. An input's beams all see tokens
 * offsets[input] to offsets[input + 1] - 1 of k and v, its prompt or its source, and then their own cache. */
typedef struct gw_beam_attention_problem {
    int64_t inputs, beams, tokens;
    const int32_t *offsets; /* [inputs + 1] */
    const int32_t *done;    /* NULL, or [inputs]: nothing is read or written for an input that is done */
    bool settled_past; /* kernels that may still be running write only q, new_k and new_v, so the rest is read early */
    int32_t heads, head_size;
    gw_dtype dtype;
    gw_heads q, k, v, out;
    float scale;
    gw_relative_bias bias; /* only with a cache; the query's position is that of the newest key */
    gw_beam_cache cache;
} gw_beam_attention_problem;

/* The most beams that a GPU's block serves with one reading of their keys, and the most blocks that divide the keys. */
enum { GW_BEAM_TILE = 4, GW_MAX_KEY_PARTS = 16 };

/* `position` counts from the end of the shared keys. It is outermost, so a short search touches little memory. */
GW_INLINE int64_t gw_cache_entry(const gw_beam_attention_problem *attention, int64_t position, int64_t row)
{
    return position * attention->inputs * attention->beams + row;
}

/* (x - mean) / sqrt(variance + epsilon) * gain + shift, over each row. */
typedef struct gw_norm_constants {
    const float *gain, *shift; /* [width] */
    float epsilon;
} gw_norm_constants;

typedef enum gw_norm_kind {
    GW_LAYER_NORM,
    GW_UNIT_LENGTH, /* x / max(|x|, epsilon), with no gain or shift */
    GW_RMS_NORM     /* a layer norm that takes the mean as 0, with no shift */
} gw_norm_kind;

/* y = norm(x). The two may differ in type. */
typedef struct gw_norm_problem {
    int64_t rows, width;
    const int32_t *live_rows;
    gw_matrix x, y;
    gw_norm_kind kind;
    gw_norm_constants norm;
} gw_norm_problem;

enum { GW_MAX_LOOKUPS = 3 };

/* y[t] = the sum of scales[i] tables[i][indices[i][t]], then a layer norm unless norm.gain is NULL. Each table has a
 * type of its own and, on a CPU, any alignment. The caller has checked the indices. */
typedef struct gw_embedding_problem {
    int64_t rows, width;
    const int32_t *live_rows;
    int32_t lookups;
    gw_matrix tables[GW_MAX_LOOKUPS];
    const int32_t *indices[GW_MAX_LOOKUPS];
    float scales[GW_MAX_LOOKUPS]; /* 0 stands for 1 */
    gw_norm_constants norm;
    gw_matrix y;
    float *y_moments; /* NULL, or where there is no norm [rows, 2]: gw_row_moments in one part */
} gw_embedding_problem;

typedef enum gw_pooling {
    GW_POOL_FIRST,
    GW_POOL_MAX,
    GW_POOL_MEAN,
    GW_POOL_MEAN_SQRT_LENGTH, /* the sum over the square root of the count */
    GW_POOL_WEIGHTED_MEAN,    /* a token weighs its position in its sequence, counted from 1 */
    GW_POOL_LAST,
    GW_POOLINGS
} gw_pooling;

/* y[b] = each mode's summary of sequence b's rows of x, side by side. The first *skip tokens of every sequence (a
 * prompt) are left out. A sequence with no token left gives zeros. */
typedef struct gw_pool_problem {
    int64_t sequences, width;
    const int32_t *offsets; /* [sequences + 1] */
    const int32_t *skip;    /* NULL: none */
    int32_t mode_count;
    gw_pooling modes[GW_POOLINGS];
    gw_matrix x, y; /* y is FP32, [sequences, mode_count * width] */
} gw_pool_problem;

/* y = activation(x) + addend, for what no GEMM takes in. It also converts types, and moves a batch's inputs and
 * results through mapped host memory: FP32 to FP32 with no activation and no addend keeps every bit. */
typedef struct gw_elementwise_problem {
    int64_t rows, width;
    const int32_t *live_rows;
    gw_matrix x, addend, y;
    gw_activation activation;
    bool gated; /* x is twice as wide, and its second half multiplies the activation of its first */
} gw_elementwise_problem;

typedef union gw_problem {
    gw_gemm_problem gemm;
    gw_attention_problem attention;
    gw_beam_attention_problem beam_attention;
    gw_norm_problem norm;
    gw_embedding_problem embedding;
    gw_pool_problem pool;
    gw_elementwise_problem elementwise;
    gw_search_problem search;
} gw_problem;

/* How a kernel divides its work. A kernel with only one way leaves the fields zero; a GEMM's tile_n of zero is all
 * of n. For attention, tile_m counts queries and tile_n keys. */
typedef struct gw_tactic {
    int32_t tile_m, tile_n;
    int32_t cluster; /* blocks that divide k or share loads; for attention, the warpgroups that divide the keys */
    int32_t stages;  /* depth of the ring of loads in shared memory */
} gw_tactic;

/* One call of a kernel. */
typedef struct gw_call {
    gw_problem problem;
    gw_tactic tactic;
    void *workspace; /* as many bytes as the kernel's row asks for, with any contents */
} gw_call;

typedef gw_status gw_kernel_fn(const gw_stream *stream, const gw_call *call, gw_error *err);
