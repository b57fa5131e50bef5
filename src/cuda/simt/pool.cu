/* Pooling each sequence's rows.
 *
 * Work    A block takes 64 columns of one sequence for one mode. Eight threads span the columns, and 32 such teams
 *         share the tokens.
 * Shared  Each team's summary, [32][64] floats; the first 64 threads combine them in order. */
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int COLUMNS = 64;
constexpr int TEAMS = 32;
constexpr int THREADS = TEAMS * COLUMNS / OCTET;

__device__ __forceinline__ float combine(gw_pooling mode, float summary, float value)
{
    if (mode == GW_POOL_MAX)
        return value > summary || isnan(value) ? value : summary;
    return summary + value;
}

/* For the tokens `first` to `end - 1` of a sequence. */
__device__ __forceinline__ float divisor_of(gw_pooling mode, int first, int end)
{
    float count = static_cast<float>(end - first);
    if (mode == GW_POOL_WEIGHTED_MEAN)
        return count * (static_cast<float>(first + 1 + end) / 2);
    if (mode == GW_POOL_MEAN_SQRT_LENGTH)
        return sqrtf(count);
    return mode == GW_POOL_MEAN ? count : 1;
}

__global__ void __launch_bounds__(THREADS) pool(const __grid_constant__ gw_pool_problem p)
{
    __shared__ float summaries[TEAMS][COLUMNS];
    const gw_pooling mode = p.modes[blockIdx.z];
    const int thread = static_cast<int>(threadIdx.x);
    const int team = thread / (COLUMNS / OCTET);
    const int own = thread % (COLUMNS / OCTET) * OCTET;
    const int64_t first_column = static_cast<int64_t>(blockIdx.y) * COLUMNS;
    admit_next_kernel();
    wait_for_previous_kernel();

    const int start = p.offsets[blockIdx.x];
    int end = p.offsets[blockIdx.x + 1] - start;
    int first = p.skip ? *p.skip : 0;
    if (mode == GW_POOL_FIRST)
        end = min(end, first + 1);
    if (mode == GW_POOL_LAST)
        first = max(first, end - 1);

    float summary[OCTET];
#pragma unroll
    for (float &value : summary)
        value = mode == GW_POOL_MAX ? -INFINITY : 0;
#pragma unroll 2
    for (int token = first + team; token < end; token += TEAMS) {
        octet x = read_octet(p.x, start + token, first_column + own, p.width);
        float weight = mode == GW_POOL_WEIGHTED_MEAN ? static_cast<float>(token + 1) : 1;
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            summary[i] = combine(mode, summary[i], weight * x.values[i]);
    }
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        summaries[team][own + i] = summary[i];
    __syncthreads();

    if (thread >= COLUMNS || first_column + thread >= p.width)
        return;
    float total = summaries[0][thread];
    for (int other = 1; other < TEAMS; other++)
        total = combine(mode, total, summaries[other][thread]);
    static_cast<float *>(p.y.data)[blockIdx.x * p.y.stride + blockIdx.z * p.width + first_column + thread] =
        first < end ? total / divisor_of(mode, first, end) : 0;
}

} // namespace

gw_status gw_pool_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_pool_problem &problem = call->problem.pool;
    dim3 grid(problem.sequences, gw_ceil_div(problem.width, COLUMNS), problem.mode_count);
    return launch(stream, pool, {grid, THREADS, 0, 0}, problem, err);
}
