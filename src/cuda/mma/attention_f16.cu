#include "cuda/mma/attention_kernel.cuh"

gw_status gw_attention_mma(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    if (call->problem.attention.dtype == GW_BF16)
        return gw_attention_mma_bf16(stream, call, err);
    return launch_attention<f16>(stream, call, err);
}
