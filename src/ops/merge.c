#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/attention_checks.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_merge_problem *merge = &problem->merge;
    (void)snprintf(text, size, "%d parts of %" PRId64 " x %" PRId64 " x %d x %d to %s", merge->part_count,
                   merge->sequences, merge->rows, merge->heads, merge->value_size, gw_dtype_name(merge->merged.dtype));
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_merge_cuda), NULL, NULL},
    {"cpu_plain", gw_needs_cpu, gw_merge_cpu_plain, NULL, NULL},
    {0},
};

const gw_op gw_merge_op = {"merge", gw_merge_validate, describe, kernels};
