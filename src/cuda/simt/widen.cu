/* Widens e4m3 weights to 16 bits. A thread takes 8 weights at a time, four times. It reads before the wait where it
 * may, so that only the stores follow the previous kernel. No shared memory. */
#include "cuda/gemm_parts.cuh"
#include "cuda/widen.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int HELD = 4;

struct widen_arguments {
    gw_matrix from, to;
    int64_t k, count; /* of octets in all */
    bool is_constant;
};

__device__ __forceinline__ uint2 read_weights(const widen_arguments &a, int64_t index)
{
    const int64_t first = 8 * index;
    const int64_t row = a.from.stride == a.k && a.to.stride == a.k ? 0 : first / a.to.stride;
    const int64_t column = first - row * a.to.stride;
    const uint8_t *from = static_cast<const uint8_t *>(a.from.data) + row * a.from.stride + column;
    if (a.k % 8 == 0 || column + 8 <= a.k)
        return __ldcs(reinterpret_cast<const uint2 *>(from));
    uint64_t bytes = 0;
#pragma unroll 1
    for (int i = 0; column + i < a.k; i++)
        bytes |= static_cast<uint64_t>(from[i]) << 8 * i;
    return {static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32)};
}

template <typename T>
__global__ void __launch_bounds__(THREADS) widen(const widen_arguments a)
{
    const int64_t first = static_cast<int64_t>(blockIdx.x) * HELD * THREADS + threadIdx.x;
    if (!a.is_constant)
        wait_for_previous_kernel();
    uint2 bytes[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        bytes[i] = read_weights(a, gw_min(first + i * THREADS, a.count - 1));
    wait_for_previous_kernel();
    admit_next_kernel();
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const uint2 low = widen_four<T>(bytes[i].x);
        const uint2 high = widen_four<T>(bytes[i].y);
        store_if(first + i * THREADS < a.count, static_cast<uint4 *>(a.to.data) + first + i * THREADS,
                 {low.x, low.y, high.x, high.y});
    }
}

} // namespace

gw_status widen_weights(const gw_stream *stream, gw_call *call, gw_error *err)
{
    gw_gemm_problem &gemm = call->problem.gemm;
    const gw_matrix widened = {call->workspace, gw_round_up(gemm.k, 8), gemm.x.dtype};
    const widen_arguments arguments = {gemm.w, widened, gemm.k, gemm.n * widened.stride / 8, gemm.constant_weights};
    gemm.w = widened;
    gemm.constant_weights = false;
    return launch(stream, widened.dtype == GW_F16 ? widen<f16> : widen<bf16>,
                  {dim3(gw_ceil_div(arguments.count, HELD * THREADS)), THREADS, 0, 0}, arguments, err);
}
