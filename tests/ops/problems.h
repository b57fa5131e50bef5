/* Described devices and sound problems for the tests to vary. Choosing a kernel never follows a pointer, so one small
 * block stands for every operand. */
#pragma once

#include "ops/gemm.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static _Alignas(256) float block[64];

static inline gw_device described_gpu(int sm, int processors, int max_shared_bytes)
{
    return (gw_device){
        .kind = GW_CUDA, .sm = sm, .processors = processors, .max_shared_bytes = max_shared_bytes, .name = "cuda:0"};
}

static inline gw_device described_cpu(gw_cpu_level level)
{
    return (gw_device){.kind = GW_CPU, .cpu_level = level, .processors = 4, .name = "cpu"};
}

static inline gw_matrix matrix_of(int64_t width, gw_dtype dtype)
{
    return (gw_matrix){block, width, dtype};
}

static inline gw_problem gemm_of(int64_t m, int64_t n, int64_t k, gw_dtype dtype)
{
    return (gw_problem){
        .gemm = {.m = m, .n = n, .k = k, .x = matrix_of(k, dtype), .w = matrix_of(k, dtype), .y = matrix_of(n, dtype)}};
}

/* 8 sequences of 128 tokens, with 12 heads. */
static inline gw_problem attention_of(int32_t head_size, gw_dtype dtype)
{
    gw_heads in = {block, 36 * (int64_t)head_size, head_size, 0}, out = {block, 12 * (int64_t)head_size, head_size, 0};
    const gw_side tokens = {.rows = 1024, .offsets = (void *)block};
    return (gw_problem){.attention = {.sequences = 8,
                                      .queries = tokens,
                                      .keys = tokens,
                                      .constant_offsets = true,
                                      .heads = 12,
                                      .kv_heads = 12,
                                      .head_size = head_size,
                                      .value_size = head_size,
                                      .dtype = dtype,
                                      .q = in,
                                      .k = in,
                                      .v = in,
                                      .out = out,
                                      .scale = 0.125f}};
}

static inline gw_problem norm_of(gw_dtype dtype)
{
    gw_matrix rows = matrix_of(384, dtype);
    return (gw_problem){.norm = {.rows = 8, .width = 384, .x = rows, .y = rows, .norm = {block, block, 1e-5f}}};
}

static inline gw_problem embedding_of(gw_dtype dtype)
{
    gw_matrix rows = matrix_of(384, dtype);
    return (gw_problem){
        .embedding = {.rows = 8, .width = 384, .lookups = 1, .tables = {rows}, .indices = {(void *)block}, .y = rows}};
}

static inline gw_problem pool_of(gw_dtype dtype)
{
    return (gw_problem){.pool = {.sequences = 8,
                                 .width = 384,
                                 .offsets = (void *)block,
                                 .mode_count = 2,
                                 .modes = {GW_POOL_MEAN, GW_POOL_MAX},
                                 .x = matrix_of(384, dtype),
                                 .y = matrix_of(768, GW_F32)}};
}

static inline gw_problem elementwise_of(gw_dtype dtype)
{
    return (gw_problem){
        .elementwise = {.rows = 8, .width = 384, .x = matrix_of(384, dtype), .y = matrix_of(384, GW_F32)}};
}

#define assert_contains(text, part)                                                                                    \
    do {                                                                                                               \
        if (!strstr((text), (part)))                                                                                   \
            fail_msg("\"%s\" lacks \"%s\"", (text), (part));                                                           \
    } while (0)
