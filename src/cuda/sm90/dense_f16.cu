#include "cuda/sm90/dense_kernel.cuh"

dense_kernel dense_kernel_for_f16(const gw_tactic &tactic, dense_variant variant)
{
    return find_dense_kernel<f16>(tactic, variant);
}
