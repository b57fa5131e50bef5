#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"
#include "ops/searcher.h"
#include "problem/search_slices.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_search_problem *search = &problem->search;
    GW_TRY(gw_search_shape_check(search->state.shape, err));
    GW_TRY(gw_require_present("the state", search->state.counts, err));
    GW_TRY(gw_require_present("logits", search->logits, err));
    if ((uintptr_t)search->logits % sizeof(float) != 0)
        return GW_FAIL(err, GW_INVALID, "the logits are not aligned to their 4 bytes");
    if (search->logits_stride < search->state.shape.vocabulary)
        return GW_FAIL(err, GW_INVALID, "the stride of the logits is %" PRId64 ", less than the vocabulary's %d tokens",
                       search->logits_stride, search->state.shape.vocabulary);
    return GW_OK;
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_search_shape shape = problem->search.state.shape;
    (void)snprintf(text, size, "%d x %d x %d, %s", shape.inputs, shape.beams, shape.vocabulary,
                   shape.sampling ? "sampling" : (shape.beams > 1 ? "beams" : "greedy"));
}

static size_t cuda_workspace(const gw_device *device, const gw_problem *problem)
{
    (void)device;
    return gw_search_workspace_at(NULL, problem->search.state.shape).bytes;
}

static const char *cpu_declines(const gw_device *device, gw_cpu_level level, const gw_problem *problem)
{
    if (!gw_has_cpu_level(device, level))
        return level == GW_CPU_PLAIN ? gw_needs_cpu(device, problem) : gw_needs_cpu_level(level);
    return problem->search.has_loop ? "cannot end a CUDA graph's loop" : NULL;
}

static const char *cpu_avx512_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_declines(device, GW_CPU_AVX512, problem);
}

static const char *cpu_avx2_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_declines(device, GW_CPU_AVX2, problem);
}

static const char *cpu_plain_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_declines(device, GW_CPU_PLAIN, problem);
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_search_cuda), NULL, cuda_workspace},
    {"cpu_avx512", cpu_avx512_declines, GW_IF_X86(gw_search_cpu_avx512), NULL, gw_search_cpu_workspace},
    {"cpu_avx2", cpu_avx2_declines, GW_IF_X86(gw_search_cpu_avx2), NULL, gw_search_cpu_workspace},
    {"cpu_plain", cpu_plain_declines, gw_search_cpu_plain, NULL, gw_search_cpu_workspace},
    {0},
};

const gw_op gw_search_op = {"search", validate, describe, kernels};
