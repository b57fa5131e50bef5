/* GPUs that are described, not found. */
#pragma once

#include "base/device.h"

/* A well-known GPU of this compute capability. */
gw_status gw_typical_gpu(int sm, gw_device *out, gw_error *err);

/* Under GODWIT_GPU=8.6 and the like, makes a real GPU pass for an older one, whose kernels then run on it. */
gw_status gw_lower_gpu(gw_device *gpu, gw_error *err);
