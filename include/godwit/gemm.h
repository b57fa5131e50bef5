/* Matrix products on the caller's memory, with FP8 or wider operands:
 *
 *     y = activation(alpha (x x_scale) (w w_scale)^T + bias) + residual       x is [m, k], w is [n, k]
 *
 * A plan fixes n, k, the types and a range of m, and holds a kernel and a tactic for each size in that range.
 * examples/gemm.c takes one through its life; <godwit/context.h> has the rules for streams and workspaces.
 *
 * Sums are FP32 and in a fixed order, so a plan gives the same bits on every run. No size or stride is refused, but
 * the fast GPU kernels need rows that start on multiples of 16 bytes. */
#ifndef GODWIT_GEMM_H
#define GODWIT_GEMM_H

#include <godwit/context.h>
#include <godwit/quantize.h>
#include <godwit/tune.h>

#include <float.h>

/* Leaves a ratio to the environment (GODWIT_PDL_OVERLAP_RATIO, GODWIT_PREFETCH_RATIO), the tuner or the shape. */
#define GW_RATIO_AUTO (-FLT_MAX)

/* Threads may share it, except while it is profiled. */
typedef struct gw_gemm_plan gw_gemm_plan;

typedef struct gw_gemm_desc {
    size_t size;
    int64_t n, k;
    int64_t min_m, max_m;            /* default: 1 and 64 */
    gw_dtype x_dtype;                /* default: GW_E4M3 */
    gw_dtype w_dtype;                /* that of x, or GW_E4M3 (default) */
    gw_dtype y_dtype;                /* FP32, that of x or, for e4m3, either 16-bit type; default: that of x, or fp16 */
    gw_scaling x_scaling, w_scaling; /* a row of x is a token, and one of w an output channel; default: none */
    gw_activation activation;        /* default: GW_IDENTITY */
    int32_t has_bias, has_residual;  /* default: 0 */
    /* Lets the tensor cores keep the whole sum of an e4m3 product, in about 14 bits; default: 0 */
    int32_t fast_accumulation;
    /* Promises that no earlier work on the stream, unless the host has waited for it, writes w, w_scale or bias. They
     * are then loaded while that work ends; default: 0 */
    int32_t constant_weights;
    /* On Hopper, the next kernel may start once this part of the weights has been asked for. A negative ratio overlaps
     * neither neighbour. At most 1; default: GW_RATIO_AUTO */
    float overlap_ratio;
    /* The part of the constant weights beyond shared memory that is pulled into L2 while the previous kernel ends. Zero
     * and negative ratios pull none. At most 1; default: GW_RATIO_AUTO */
    float prefetch_ratio;
    const char *kernel; /* forces a row of the kernel table; default: NULL */
} gw_gemm_desc;

GW_API void gw_gemm_desc_init(gw_gemm_desc *desc, size_t size);

/* Takes the context's tuned tactics where it has them, and estimates elsewhere. On failure *out is NULL. */
GW_API gw_status gw_gemm_plan_create(gw_context *context, const gw_gemm_desc *desc, gw_gemm_plan **out, gw_error *err);
GW_API void gw_gemm_plan_destroy(gw_gemm_plan *plan);

/* Set desc->size first. The defaults are filled in, and `kernel` lasts as long as the plan. */
GW_API void gw_gemm_plan_describe(const gw_gemm_plan *plan, gw_gemm_desc *desc);

/* The bytes that serve every m of the range. Profiling keeps within them. */
GW_API size_t gw_gemm_plan_workspace(const gw_gemm_plan *plan);

/* Times the tactics for each size in the range, on memory and a stream of its own, and keeps the fastest. The context
 * keeps them too, for its later plans and for gw_context_save_tactics(). desc may be NULL. A call that fails or is
 * cancelled keeps the sizes that it has finished. */
GW_API gw_status gw_gemm_plan_profile(gw_gemm_plan *plan, const gw_tune_desc *desc, gw_error *err);

/* Writes the descriptor and the tuned tactics, and sets *size to their length. With NULL bytes it only does that. */
GW_API gw_status gw_gemm_plan_serialize(const gw_gemm_plan *plan, void *bytes, size_t capacity, size_t *size,
                                        gw_error *err);

/* Makes a plan from such bytes. Tactics that were tuned for another device or kernel set are dropped, with a notice to
 * the context's callback. Damaged bytes are GW_BAD_FILE. */
GW_API gw_status gw_gemm_plan_load(gw_context *context, const void *bytes, size_t size, gw_gemm_plan **out,
                                   gw_error *err);

/* A run's operands. The optional ones are those that the plan's descriptor names. y overlaps no other. */
typedef struct gw_gemm_args {
    size_t size;
    int64_t m; /* in the plan's range, or 0 */
    const void *x, *w;
    void *y;
    const void *residual;                                  /* [m, n], in the type of y */
    int64_t x_stride, w_stride, y_stride, residual_stride; /* default: GW_PACKED */
    const float *x_scale, *w_scale;                        /* one value, or one for each row */
    const float *bias;                                     /* [n] */
    double alpha;                                          /* rounded to FP32; default: 1 */
    void *workspace;
    size_t workspace_bytes;
    void *stream;
} gw_gemm_args;

GW_API void gw_gemm_args_init(gw_gemm_args *args, size_t size);
GW_API gw_status gw_gemm(const gw_gemm_plan *plan, const gw_gemm_args *args, gw_error *err);

typedef struct gw_gemm_kernel_info {
    size_t size;         /* set it to sizeof(gw_gemm_kernel_info) before the call */
    char kernel[32];     /* "sm90_split" */
    char tactic[128];    /* in words; may be empty */
    double microseconds; /* as the tuner measured it; 0 where it is not tuned */
} gw_gemm_kernel_info;

/* What gw_gemm() would run. Pointers count only for their alignment, and may be NULL. */
GW_API gw_status gw_gemm_explain(const gw_gemm_plan *plan, const gw_gemm_args *args, gw_gemm_kernel_info *info,
                                 gw_error *err);

#endif
