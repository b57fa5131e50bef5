/* One entry of each row's softmax. A block takes a row, in two passes. Shared memory holds a partial result a warp. */
#include "cuda/block.cuh"

namespace
{

constexpr int THREADS = 1024;

__global__ void __launch_bounds__(THREADS) probability(const gw_probability_problem p)
{
    __shared__ float partial[2][THREADS / WARP];
    const float *logits = static_cast<const float *>(gw_matrix_at(p.logits, blockIdx.x, 0));
    admit_next_kernel();
    wait_for_previous_kernel();
    const int64_t width = live_count(p.live_width, p.width);
    const int64_t target = p.targets[blockIdx.x];
    float highest = -INFINITY;
    float total = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < width; i += THREADS)
        highest = fmaxf(highest, logits[i]);
    highest = block_max(highest, partial[0]);
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < width; i += THREADS)
        total += expf(logits[i] - highest);
    total = block_sum(total, partial[1]);
    if (threadIdx.x == 0)
        p.y[blockIdx.x] = target >= 0 && target < width ? expf(logits[target] - highest) / total : 0;
}

} // namespace

gw_status gw_probability_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_probability_problem &p = call->problem.probability;
    return launch(stream, probability, {dim3(p.rows), THREADS, 0, 0}, p, err);
}
