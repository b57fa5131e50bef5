/* The GEMM that takes any size, type and alignment on any GPU, without tensor cores. It serves classification heads
 * of a few labels, and whatever the fast kernels decline.
 *
 * Work    A warp takes 4 rows by 4 columns, and its lanes divide k. A block is 4 x 2 such warps, which share their
 *         operands through the cache. No shared memory.
 * Edges   Rows and columns past the end repeat the last one, and are not stored.
 * Ratios  With no slabs to count, it admits the next kernel at its start, or for a ratio above a half after its
 *         products. It prefetches its columns' share of the weights. */
#include "cuda/gemm_parts.cuh"
#include "cuda/simt/elements.cuh"
#include "problem/activation.h"

namespace
{

constexpr int SIDE = 4;
constexpr int BLOCK_ROWS = 4 * SIDE;
constexpr int BLOCK_COLUMNS = 2 * SIDE;
constexpr int THREADS = 8 * WARP;

struct simt_arguments {
    gw_gemm_problem gemm;
    float overlap_ratio;
    int64_t prefetched_bytes; /* of each row of w */
};

__global__ void __launch_bounds__(THREADS) gemm_simt(const simt_arguments a)
{
    const gw_gemm_problem &p = a.gemm;
    const int64_t blocks_across = gw_ceil_div(p.n, BLOCK_COLUMNS);
    const int64_t first_row = blockIdx.x / blocks_across * BLOCK_ROWS + warp_index() / 2 * SIDE;
    const int64_t first_column = blockIdx.x % blocks_across * BLOCK_COLUMNS + warp_index() % 2 * SIDE;
    const int lane = lane_index();
    if (a.overlap_ratio >= 0 && a.overlap_ratio <= 0.5F)
        admit_next_kernel();
    if (first_row == 0 && first_column + lane % SIDE < p.n)
        prefetch_lines(gw_matrix_at(p.w, first_column + lane % SIDE, 0), a.prefetched_bytes, lane / SIDE, WARP / SIDE);
    wait_for_previous_kernel();
    const int64_t rows = live_count(p.live_rows, p.m);
    if (first_row >= rows || first_column >= p.n)
        return;

    float sums[SIDE * SIDE] = {};
    for (int64_t depth = lane * OCTET; depth < p.k; depth += WARP * OCTET) {
        octet x[SIDE];
        octet w[SIDE];
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            x[i] = read_octet_or_e4m3(p.x, gw_min(first_row + i, rows - 1), depth, p.k);
            w[i] = read_octet_or_e4m3(p.w, gw_min(first_column + i, p.n - 1), depth, p.k);
        }
#pragma unroll
        for (int i = 0; i < SIDE * SIDE * OCTET; i++)
            sums[i / OCTET] += x[i / OCTET / SIDE].values[i % OCTET] * w[i / OCTET % SIDE].values[i % OCTET];
    }

    if (a.overlap_ratio > 0.5F)
        admit_next_kernel();
    float value = lanes_sum_each<WARP>(sums);
    int64_t row = first_row + lane / SIDE;
    int64_t column = first_column + lane % SIDE;
    if (lane >= SIDE * SIDE || row >= rows || column >= p.n)
        return;
    value = value * scale_of_column(p, static_cast<int>(column)) * scale_at(p.x_scale, static_cast<int>(row), p.m);
    value = gw_activation_apply(p.activation, value + (p.bias ? p.bias[column] : 0));
    if (p.residual.data)
        value += read_element(p.residual.data, p.residual.dtype, row * p.residual.stride + column);
    write_element(p.y.data, p.y.dtype, row * p.y.stride + column, value);
}

} // namespace

gw_status gw_gemm_cuda_simt(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_gemm_problem &problem = call->problem.gemm;
    int64_t blocks = gw_ceil_div(problem.m, BLOCK_ROWS) * gw_ceil_div(problem.n, BLOCK_COLUMNS);
    if (blocks > INT32_MAX)
        return GW_FAIL(err, GW_UNSUPPORTED, "a GEMM of %lld tiles does not fit one launch",
                       static_cast<long long>(blocks));
    const simt_arguments arguments = {problem, call->tactic.overlap_ratio,
                                      prefetched_of(call, problem.k * gw_dtype_size(problem.w.dtype))};
    return launch(stream, gemm_simt, {dim3(blocks), THREADS, 0, 0}, arguments, err);
}
