/* y = activation(x) + addend. A thread takes an octet, and the grid strides over the rest. No shared memory.
 *
 * With a projection a block stays within a row, and finds that row's product for itself: a partial sum for each warp
 * goes through shared memory. */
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

__global__ void __launch_bounds__(THREADS) add_projection(const gw_elementwise_problem p)
{
    __shared__ float partial[THREADS / WARP];
    constexpr int SPAN = THREADS * OCTET;
    const auto blocks_across = static_cast<unsigned>(gw_ceil_div(p.width, SPAN));
    const int64_t row = blockIdx.x / blocks_across, own = threadIdx.x * OCTET;
    const int64_t column = static_cast<int64_t>(blockIdx.x % blocks_across) * SPAN + own;
    admit_next_kernel();
    wait_for_previous_kernel();
    if (row >= live_count(p.live_rows, p.rows))
        return;
    octet y = read_octet(p.x, row, column, p.width);
    float product = 0;
    for (int64_t depth = own; depth < p.addend_width; depth += SPAN) {
        const octet direction = read_octet(p.projection, depth, p.addend_width);
        const octet addend = read_octet(p.addend, row, depth, p.addend_width);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            product += addend.values[i] * direction.values[i];
    }
    product = lanes_sum<WARP>(product);
    if (lane_index() == 0)
        partial[threadIdx.x / WARP] = product;
    __syncthreads();
    product = lanes_sum<THREADS / WARP>(partial[lane_index() % (THREADS / WARP)]);
#pragma unroll
    for (float &value : y.values)
        value += product;
    write_octet(p.y, row, column, p.width, y);
}

} // namespace

gw_status gw_elementwise_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    constexpr int64_t BLOCKS_A_PROCESSOR = 16;
    const gw_elementwise_problem &problem = call->problem.elementwise;
    if (problem.projection) {
        const dim3 grid(problem.rows * gw_ceil_div(problem.width, THREADS * OCTET));
        return launch(stream, add_projection, {grid, THREADS, 0, 0}, problem, err);
    }
    int64_t blocks = gw_ceil_div(problem.rows * gw_ceil_div(problem.width, OCTET), THREADS);
    blocks = gw_min(blocks, BLOCKS_A_PROCESSOR * stream->device->processors);
    return launch(stream, elementwise, {dim3(blocks), THREADS, 0, 0}, problem, err);
}
