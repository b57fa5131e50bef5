#include "base/gpu_kinds.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct gpu_kind {
    int sm, processors, shared_kilobytes; /* that one block may ask for */
    const char *name, *model;
} kinds[] = {{75, 40, 64, "7.5", "T4"},         {80, 108, 163, "8.0", "A100"}, {86, 72, 99, "8.6", "A10"},
             {89, 142, 99, "8.9", "L40S"},      {90, 132, 227, "9.0", "H100"}, {100, 148, 227, "10.0", "B200"},
             {120, 170, 99, "12.0", "RTX 5090"}};

gw_status gw_typical_gpu(int sm, gw_device *out, gw_error *err)
{
    for (const struct gpu_kind *kind = kinds; kind < kinds + GW_COUNT(kinds); kind++) {
        if (kind->sm != sm)
            continue;
        *out = (gw_device){.kind = GW_CUDA,
                           .sm = sm,
                           .processors = kind->processors,
                           .max_shared_bytes = kind->shared_kilobytes << 10};
        (void)snprintf(out->name, sizeof out->name, "sm_%d", sm);
        (void)snprintf(out->description, sizeof out->description, "%s", kind->model);
        return GW_OK;
    }
    return GW_FAIL(
        err, GW_INVALID,
        "there is no description of compute capability %d.%d, only of 7.5, 8.0, 8.6, 8.9, 9.0, 10.0 and 12.0", sm / 10,
        sm % 10);
}

gw_status gw_lower_gpu(gw_device *gpu, gw_error *err)
{
    const char *wanted = getenv("GODWIT_GPU");
    if (!wanted || !*wanted)
        return GW_OK;
    /* Hopper's kernels run on nothing newer, so nothing may pass for it. */
    for (const struct gpu_kind *kind = kinds; kind->sm < 90; kind++) {
        if (strcmp(wanted, kind->name) != 0)
            continue;
        if (kind->sm < gpu->sm) {
            const size_t used = strlen(gpu->description);
            gpu->sm = kind->sm;
            gpu->max_shared_bytes = (int)gw_min(gpu->max_shared_bytes, kind->shared_kilobytes << 10);
            (void)snprintf(gpu->description + used, sizeof gpu->description - used, " as %s", kind->name);
        }
        return GW_OK;
    }
    return GW_FAIL(err, GW_INVALID, "GODWIT_GPU is \"%.64s\": it must be 7.5, 8.0, 8.6 or 8.9", wanted);
}
