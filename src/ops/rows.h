/* What the ops' files share: common reasons to decline, checks of arguments, and pieces of descriptions. */
#pragma once

#include "cpu/kernels.h"
#include "ops/op.h"

/* A row stays in its table when the build leaves its kernel out, so that it can still be explained and tested. */
#if GW_WITH_CUDA
#define GW_IF_CUDA(kernel) kernel
#else
#define GW_IF_CUDA(kernel) NULL
#endif

#ifdef GW_WITHOUT_HOPPER
#define GW_IF_HOPPER(kernel) NULL
#else
#define GW_IF_HOPPER(kernel) GW_IF_CUDA(kernel)
#endif

#if GW_WITH_X86
#define GW_IF_X86(kernel) kernel
#else
#define GW_IF_X86(kernel) NULL
#endif

/* For rows that take every valid problem on their kind of device. */
const char *gw_needs_gpu(const gw_device *device, const gw_problem *problem);
const char *gw_needs_cpu(const gw_device *device, const gw_problem *problem);

bool gw_has_cpu_level(const gw_device *device, gw_cpu_level level);
const char *gw_needs_cpu_level(gw_cpu_level level); /* the reason to give a device that lacks it */

/* Each names the argument in its reason. A size runs from 1 to INT32_MAX, as live counts and offsets are 32-bit. */
gw_status gw_require_size(const char *name, int64_t size, gw_error *err);
gw_status gw_require_present(const char *name, const void *data, gw_error *err);
gw_status gw_require_float_type(const char *name, gw_dtype dtype, gw_error *err);
gw_status gw_require_matrix(const char *name, gw_matrix matrix, int64_t width, gw_error *err);
gw_status gw_require_matrix_or_e4m3(const char *name, gw_matrix matrix, int64_t width, gw_error *err);
gw_status gw_require_epsilon(const char *name, float epsilon, gw_error *err);
gw_status gw_require_activation(gw_activation activation, gw_error *err);
gw_status gw_require_layer_norm(const gw_norm_constants *norm, gw_error *err);

const char *gw_activation_name(gw_activation activation); /* "gelu" */

/* Adds to the string in `text`, cutting off what does not fit. */
void gw_text_append(char *text, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* The blocks that share a multiprocessor, if its registers hold `most`. Each also has 1 KB of shared memory reserved.
 */
static inline int64_t gw_blocks_together(const gw_device *device, int64_t most, int shared_bytes)
{
    return gw_max(1, gw_min(most, (device->max_shared_bytes + 1024) / (shared_bytes + 1024)));
}
