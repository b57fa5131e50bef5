/* y = activation(x) + addend. A thread takes an octet, and the grid strides over the rest. No shared memory. */
#include "cuda/simt/elements.cuh"
#include "problem/activation.h"

namespace
{

constexpr int THREADS = 128;

__global__ void __launch_bounds__(THREADS) elementwise(const gw_elementwise_problem p)
{
    const int64_t octets = gw_ceil_div(p.width, OCTET);
    admit_next_kernel();
    wait_for_previous_kernel();
    const int64_t count = live_count(p.live_rows, p.rows) * octets;
    for (int64_t index = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x; index < count;
         index += static_cast<int64_t>(gridDim.x) * THREADS) {
        int64_t row = index / octets;
        int64_t column = (index - row * octets) * OCTET;
        octet y = read_octet(p.x, row, column, p.width);
        if (p.activation != GW_IDENTITY) {
#pragma unroll
            for (float &value : y.values)
                value = gw_activation_apply(p.activation, value);
        }
        if (p.gated) {
            const octet factor = read_octet(p.x, row, p.width + column, 2 * p.width);
#pragma unroll
            for (int i = 0; i < OCTET; i++)
                y.values[i] *= factor.values[i];
        }
        if (p.addend.data)
            add_to(y, read_octet(p.addend, row, column, p.width));
        write_octet(p.y, row, column, p.width, y);
    }
}

} // namespace

gw_status gw_elementwise_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    constexpr int64_t BLOCKS_A_PROCESSOR = 16;
    const gw_elementwise_problem &problem = call->problem.elementwise;
    int64_t blocks = gw_ceil_div(problem.rows * gw_ceil_div(problem.width, OCTET), THREADS);
    blocks = gw_min(blocks, BLOCKS_A_PROCESSOR * stream->device->processors);
    return launch(stream, elementwise, {dim3(blocks), THREADS, 0, 0}, problem, err);
}
