#include "cuda/sm90/dense_kernel.cuh"

dense_kernel dense_kernel_for_fast_e4m3(const gw_tactic &tactic, dense_variant variant)
{
    return find_dense_kernel<e4m3>(tactic, variant);
}
