/* The variants of Hopper's attention for heads of up to 64 channels. */
#include "cuda/sm90/attention_kernel.cuh"

attention_kernel narrow_attention(const gw_sm90_attention_variant &variant, gw_dtype dtype)
{
    GW_SM90_ATTENTION_NARROW(GW_FIND_ATTENTION)
    return nullptr;
}
