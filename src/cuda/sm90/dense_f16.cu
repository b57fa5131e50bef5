#include "cuda/sm90/dense_kernel.cuh"

dense_kernel dense_kernel_for_f16(const gw_tactic &tactic, bool take_turns, bool general)
{
    return find_dense_kernel<f16>(tactic, take_turns, general);
}
