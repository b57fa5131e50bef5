/* The variants of Hopper's attention for heads of 72 to 128 channels. */
#include "cuda/sm90/attention_kernel.cuh"

attention_kernel medium_attention(const gw_sm90_attention_variant &variant, gw_dtype dtype)
{
    GW_SM90_ATTENTION_MEDIUM(GW_FIND_ATTENTION)
    return nullptr;
}
