#include "cuda/sm90/dense_kernel.cuh"

dense_kernel dense_kernel_for_bf16(const gw_tactic &tactic, dense_variant variant)
{
    return find_dense_kernel<bf16>(tactic, variant);
}
