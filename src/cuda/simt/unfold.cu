/* Lays each frame beside its neighbours, for a convolution's GEMM. A thread takes an octet of channels for one row of
 * the result; neighbouring threads differ in whichever of frame and channel is contiguous in x. No shared memory. */
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int THREADS = 128;

__device__ __forceinline__ octet read_frame(const gw_unfold_problem &p, int64_t window, int64_t frame, int64_t channel)
{
    octet read = {};
    if (frame < 0 || frame >= p.frames)
        return read;
    if (!p.channels_first)
        return read_octet(p.x, window * p.frames + frame, channel, p.channels);
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        if (channel + i < p.channels)
            read.values[i] =
                read_element(p.x.data, p.x.dtype, (window * p.channels + channel + i) * p.x.stride + frame);
    return read;
}

__global__ void __launch_bounds__(THREADS) unfold(const gw_unfold_problem p)
{
    const int64_t octets = gw_ceil_div(p.channels, OCTET);
    const int64_t rows = p.windows * p.frames / p.step;
    const int64_t index = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
    const int64_t row = p.channels_first ? index % rows : index / octets;
    const int64_t channel = OCTET * (p.channels_first ? index / rows : index % octets);
    const int64_t window = row * p.step / p.frames;
    const int64_t centre = row * p.step - window * p.frames;
    wait_for_previous_kernel();
    admit_next_kernel();
    if (index >= rows * octets)
        return;
    octet written[GW_TAPS];
#pragma unroll
    for (int tap = 0; tap < GW_TAPS; tap++) {
        const octet frame = read_frame(p, window, centre + tap - GW_TAPS / 2, channel);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            written[(i * GW_TAPS + tap) / OCTET].values[(i * GW_TAPS + tap) % OCTET] = frame.values[i];
    }
#pragma unroll
    for (int64_t i = 0; i < GW_TAPS; i++)
        write_octet(p.y, row, channel * GW_TAPS + i * OCTET, p.channels * GW_TAPS, written[i]);
}

} // namespace

gw_status gw_unfold_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_unfold_problem &p = call->problem.unfold;
    const int64_t threads = p.windows * p.frames / p.step * gw_ceil_div(p.channels, OCTET);
    return launch(stream, unfold, {dim3(gw_ceil_div(threads, THREADS)), THREADS, 0, 0}, p, err);
}
