/* The launchers of attention_kernel.cuh in 16 bits. The first takes both types. */
#pragma once

#include "cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
gw_kernel_fn gw_attention_mma, gw_attention_mma_bf16;
#ifdef __cplusplus
}
#endif
