/* Merges attention's partial results by their LSE, and starts its statistics at -inf.
 *
 * Work    A few lanes of one warp take one head of one row, eight channels each at a time. */
#include "problem/merge.h"

#include "cuda/attention_results.cuh"
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int THREADS = 256;

struct merge_arguments {
    gw_merge_problem merge;
    int lanes; /* of each row; a power of two */
};

__device__ __forceinline__ gw_matrix row_of(const gw_attention_part &part, const gw_merged_row &at)
{
    return {gw_matrix_at({part.out.data, 0, part.dtype}, 0, gw_merged_index(&part.out, &at)), 0, part.dtype};
}

__global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ merge_arguments a)
{
    const gw_merge_problem &p = a.merge;
    const int lane = lane_index() % a.lanes;
    const int64_t rows = gw_merged_rows(&p);
    const int64_t step = THREADS / a.lanes;
    admit_next_kernel();
    wait_for_previous_kernel();
    for (int64_t first = blockIdx.x * step; first < rows; first += gridDim.x * step) {
        const int64_t number = first + threadIdx.x / a.lanes;
        const gw_merged_row at = gw_weigh_parts(&p, gw_min(number, rows - 1));
        /* The merged lse may take a part's place, so every lane must have read that. */
        __syncwarp();
        if (number >= rows)
            continue;
        for (int64_t channel = OCTET * lane; channel < p.value_size; channel += OCTET * a.lanes) {
            octet sum = {};
#pragma unroll
            for (int i = 0; i < GW_MAX_MERGED_PARTS; i++)
                if (i < p.part_count && at.shares[i] != 0)
                    add_to(sum, read_octet(row_of(p.parts[i], at), 0, channel, p.value_size), at.shares[i]);
            write_octet(row_of(p.merged, at), 0, channel, p.value_size, sum);
        }
        if (lane == 0 && p.merged.lse.data)
            static_cast<float *>(p.merged.lse.data)[gw_merged_index(&p.merged.lse, &at)] = at.lse;
    }
}

__global__ void __launch_bounds__(THREADS) start_statistics(const __grid_constant__ gw_attention_problem p)
{
    admit_next_kernel();
    wait_for_previous_kernel();
    for (int head = static_cast<int>(threadIdx.x); p.max_logits && head < p.heads; head += THREADS)
        p.max_logits[head] = -INFINITY;
    for (int64_t row = threadIdx.x; row < p.sequences * p.padded_lse_rows; row += THREADS)
        clear_lse(p, row / p.padded_lse_rows, static_cast<int>(row % p.padded_lse_rows));
}

} // namespace

gw_status gw_merge_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    merge_arguments a = {call->problem.merge, 1};
    while (a.lanes < WARP && a.lanes * OCTET < a.merge.value_size)
        a.lanes *= 2;
    const int64_t blocks = gw_ceil_div(gw_merged_rows(&a.merge), THREADS / a.lanes);
    return launch(stream, merge, {dim3(gw_min(blocks, INT32_MAX)), THREADS, 0, 0}, a, err);
}

gw_status gw_start_statistics_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return launch(stream, start_statistics, {dim3(1), THREADS, 0, 0}, call->problem.attention, err);
}
