/* The variants of Hopper's attention for heads of more than 128 channels. */
#include "cuda/sm90/attention_kernel.cuh"

attention_kernel wide_attention(const gw_sm90_attention_variant &variant, gw_dtype dtype)
{
    GW_SM90_ATTENTION_WIDE(GW_FIND_ATTENTION)
    return nullptr;
}
