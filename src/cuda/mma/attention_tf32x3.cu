#include "cuda/mma/attention_kernel.cuh"

gw_status gw_attention_mma_tf32x3(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch_attention<float>(stream, call, err);
}
