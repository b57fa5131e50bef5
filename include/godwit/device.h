/* The devices that models can run on. */
#ifndef GODWIT_DEVICE_H
#define GODWIT_DEVICE_H

#include <godwit/status.h>

#include <stddef.h>
#include <stdint.h>

typedef struct gw_device_info {
    size_t size;           /* set it to sizeof(gw_device_info) before the call */
    char name[16];         /* "cpu", "cuda:0" */
    char description[128]; /* "NVIDIA H100 80GB HBM3", "x86-64 with AVX2" */
    int64_t memory_bytes;
    int32_t compute_capability; /* 90 for 9.0; 0 on a CPU */
    int32_t processors;         /* multiprocessors, or the default thread count */
} gw_device_info;

/* The number of usable GPUs. Where it is 0, `why_none` (which may be NULL) says why. */
GW_API int32_t gw_gpu_count(gw_error *why_none);

/* `name` is "auto", "cpu", "cuda" or "cuda:N". */
GW_API gw_status gw_device_describe(const char *name, gw_device_info *info, gw_error *err);

#endif
