#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"
#include "ops/sm90_rows.h"

#include <inttypes.h>
#include <stdio.h>

/* Tokens may be the outer dimension, or heads. */
static bool output_overlaps_itself(const gw_attention_problem *attention)
{
    int64_t token = attention->out.token_stride, head = attention->out.head_stride, size = attention->head_size;
    if (attention->heads == 1 || attention->tokens == 1)
        return (attention->tokens > 1 && token < size) || (attention->heads > 1 && head < size);
    bool tokens_outer = head >= size && (token - size) / (attention->heads - 1) >= head;
    bool heads_outer = token >= size && (head - size) / (attention->tokens - 1) >= token;
    return !tokens_outer && !heads_outer;
}

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_attention_problem *attention = &problem->attention;
    GW_TRY(gw_require_size("sequences", attention->sequences, err));
    GW_TRY(gw_require_size("tokens", attention->tokens, err));
    GW_TRY(gw_require_size("heads", attention->heads, err));
    GW_TRY(gw_require_size("head_size", attention->head_size, err));
    GW_TRY(gw_require_present("offsets", attention->offsets, err));
    GW_TRY(gw_require_float_type("q, k and v", attention->dtype, err));
    GW_TRY(gw_require_heads("q", attention->q, err));
    GW_TRY(gw_require_heads("k", attention->k, err));
    GW_TRY(gw_require_heads("v", attention->v, err));
    GW_TRY(gw_require_heads("out", attention->out, err));
    if (output_overlaps_itself(attention))
        return GW_FAIL(err, GW_INVALID, "the strides of out make its heads overlap");
    return gw_require_scoring(attention->scale, attention->bias, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_attention_problem *attention = &problem->attention;
    (void)snprintf(text, size, "%" PRId64 " tokens in %" PRId64 " sequence%s, %d x %d %s%s", attention->tokens,
                   attention->sequences, attention->sequences == 1 ? "" : "s", attention->heads, attention->head_size,
                   gw_dtype_name(attention->dtype), attention->causal ? ", causal" : "");
    if (attention->bias.values)
        gw_text_append(text, size, ", relative bias");
}

static bool is_float4_aligned(gw_heads heads)
{
    return (uintptr_t)heads.data % 16 == 0 && heads.token_stride % 4 == 0 && heads.head_stride % 4 == 0;
}

static const char *mma_tf32x3_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_attention_problem *attention = &problem->attention;
    if (device->kind != GW_CUDA || device->sm < 80)
        return "needs compute capability 8.0 or later";
    if (attention->dtype != GW_F32)
        return "needs fp32 operands";
    if (attention->head_size != 32 && attention->head_size != 64)
        return "needs a head size of 32 or 64";
    if (!(attention->scale > 0))
        return "needs a positive scale";
    if (!is_float4_aligned(attention->q) || !is_float4_aligned(attention->k) || !is_float4_aligned(attention->v) ||
        !is_float4_aligned(attention->out))
        return "needs pointers and strides aligned to 16 bytes";
    return NULL;
}

static const char *cuda_simt_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = gw_needs_gpu(device, problem);
    if (reason)
        return reason;
    return problem->attention.head_size <= 256 ? NULL : "needs a head size of at most 256";
}

static const char *cpu_vector_declines(const gw_device *device, gw_cpu_level level,
                                       const gw_attention_problem *attention)
{
    if (!gw_has_cpu_level(device, level))
        return gw_needs_cpu_level(level);
    if (attention->dtype != GW_F32)
        return "needs fp32 operands";
    return attention->head_size <= GW_CPU_MAX_HEAD_SIZE ? NULL : "needs a head size of at most 256";
}

static const char *cpu_avx512_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX512, &problem->attention);
}

static const char *cpu_avx2_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX2, &problem->attention);
}

static const gw_kernel kernels[] = {
    {"sm90", gw_sm90_attention_declines, GW_IF_CUDA(gw_attention_sm90), gw_sm90_attention_tactics, NULL},
    {"mma_tf32x3", mma_tf32x3_declines, GW_IF_CUDA(gw_attention_mma_tf32x3), NULL, NULL},
    {"cuda_simt", cuda_simt_declines, GW_IF_CUDA(gw_attention_cuda_simt), NULL, NULL},
    {"cpu_avx512", cpu_avx512_declines, GW_IF_X86(gw_attention_cpu_avx512), NULL, gw_attention_cpu_vector_workspace},
    {"cpu_avx2", cpu_avx2_declines, GW_IF_X86(gw_attention_cpu_avx2), NULL, gw_attention_cpu_vector_workspace},
    {"cpu_plain", gw_needs_cpu, gw_attention_cpu_plain, NULL, gw_attention_cpu_plain_workspace},
    {0},
};

const gw_op gw_attention_op = {"attention", validate, describe, kernels};
