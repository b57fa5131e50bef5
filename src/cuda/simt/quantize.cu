/* Conversion to e4m3.
 *
 * Work    A thread holds up to four octets of a row. For a row's dynamic scale, a block takes the row and reads it
 * once, if its threads can hold it. Otherwise warps stride over pieces of 1024 columns; for a tensor's dynamic scale a
 * first kernel leaves each block's peak in the workspace. Packed rows under one scale count as one long row. Shared  A
 * peak for each warp. */
#include "cuda/simt/elements.cuh"
#include "problem/quantize_scale.h"

#include <cuda_fp8.h>

namespace
{

constexpr int HELD = 4;
constexpr int PIECE = WARP * HELD * OCTET;
constexpr int PIECE_THREADS = 256;
constexpr int MAX_ROW_THREADS = 1024;

struct quantize_arguments {
    gw_quantize_problem p;
    float *peaks; /* one from each block of find_peaks(), or NULL */
};

/* One thread's octets: from `first`, `step` columns apart. */
struct held_octets {
    int64_t row, first;
    int step;
    octet octets[HELD];

    __device__ __forceinline__ void read(const gw_quantize_problem &p)
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            octets[i] = first + i * step < p.width ? read_octet(p.x, row, first + i * step, p.width) : octet{};
    }

    __device__ __forceinline__ float raise(float peak) const
    {
#pragma unroll
        for (int i = 0; i < HELD * OCTET; i++)
            peak = gw_raise_peak(peak, octets[i / OCTET].values[i % OCTET]);
        return peak;
    }

    __device__ __forceinline__ void write(const gw_quantize_problem &p, float scale) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const int64_t column = first + i * step;
            if (column >= p.width)
                return;
            uint64_t bytes = 0;
#pragma unroll
            for (int j = 0; j < OCTET; j += 2) {
                const float2 pair = {octets[i].values[j] / scale, octets[i].values[j + 1] / scale};
                bytes |= static_cast<uint64_t>(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << 8 * j;
            }
            uint8_t *to = static_cast<uint8_t *>(p.y.data) + row * p.y.stride + column;
            if (column + OCTET <= p.width && reinterpret_cast<uintptr_t>(to) % OCTET == 0) {
                *reinterpret_cast<uint64_t *>(to) = bytes;
                continue;
            }
#pragma unroll 1
            for (int j = 0; j < OCTET && column + j < p.width; j++)
                to[j] = static_cast<uint8_t>(bytes >> 8 * j);
        }
    }
};

/* Once a kernel. */
__device__ __forceinline__ float peak_of_block(float peak)
{
    __shared__ float of_warps[MAX_ROW_THREADS / WARP];
    const int warp = warp_index();
    peak = lanes_max<WARP>(peak);
    if (lane_index() == 0)
        of_warps[warp] = peak;
    __syncthreads();
    return lanes_max<WARP>(lane_index() < blockDim.x / WARP ? of_warps[lane_index()] : 0);
}

template <typename Visit>
__device__ __forceinline__ void for_each_piece(const gw_quantize_problem &p, Visit visit)
{
    constexpr int WARPS = PIECE_THREADS / WARP;
    const int64_t across = gw_ceil_div(p.width, PIECE);
#pragma unroll 1
    for (int64_t piece = blockIdx.x * WARPS + warp_index(); piece < p.rows * across; piece += gridDim.x * WARPS) {
        const int64_t row = piece / across;
        held_octets held = {row, (piece - row * across) * PIECE + lane_index() * OCTET, WARP * OCTET};
        held.read(p);
        visit(held);
    }
}

__global__ void __launch_bounds__(PIECE_THREADS) find_peaks(const quantize_arguments a)
{
    wait_for_previous_kernel();
    admit_next_kernel();
    float peak = 0;
    for_each_piece(a.p, [&](const held_octets &held) { peak = held.raise(peak); });
    peak = peak_of_block(peak);
    if (threadIdx.x == 0)
        a.peaks[blockIdx.x] = peak;
}

__global__ void __launch_bounds__(PIECE_THREADS) convert_pieces(const quantize_arguments a)
{
    wait_for_previous_kernel();
    admit_next_kernel();
    float found = 0;
    if (a.peaks) {
        for (unsigned block = threadIdx.x; block < gridDim.x; block += PIECE_THREADS)
            found = fmaxf(found, a.peaks[block]);
        found = gw_scale_for_peak(peak_of_block(found));
        if (blockIdx.x == 0 && threadIdx.x == 0)
            a.p.scales[0] = found;
    }
    for_each_piece(a.p, [&](const held_octets &held) {
        held.write(a.p, a.peaks ? found : a.p.scales[a.p.each_row ? held.row : 0]);
    });
}

__global__ void __launch_bounds__(MAX_ROW_THREADS) convert_rows(const gw_quantize_problem p)
{
    const int step = static_cast<int>(blockDim.x) * OCTET;
    const int64_t first = threadIdx.x * OCTET;
    admit_next_kernel();
    wait_for_previous_kernel();
    held_octets held = {blockIdx.x, first, step};
    float peak = 0;
#pragma unroll 1
    for (;; held.first += HELD * step) {
        held.read(p);
        peak = held.raise(peak);
        if (held.first + HELD * step >= p.width)
            break;
    }
    const float scale = gw_scale_for_peak(peak_of_block(peak));
    if (threadIdx.x == 0)
        p.scales[blockIdx.x] = scale;
#pragma unroll 1
    for (;;) {
        held.write(p, scale);
        if (held.first == first)
            break;
        held.first -= HELD * step;
        held.read(p);
    }
}

} // namespace

gw_status gw_quantize_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    gw_quantize_problem p = call->problem.quantize;
    if (!p.each_row && p.x.stride == p.width && p.y.stride == p.width) {
        p.width *= p.rows;
        p.rows = 1;
    }
    if (p.dynamic && (p.each_row || (p.rows == 1 && p.width <= MAX_ROW_THREADS * HELD * OCTET))) {
        /* A few rows are done soonest with an octet a thread. */
        const int columns_a_thread = p.rows < stream->device->processors ? OCTET : HELD * OCTET;
        const int64_t threads = gw_min(gw_round_up(gw_ceil_div(p.width, columns_a_thread), WARP), MAX_ROW_THREADS);
        return launch(stream, convert_rows, {dim3(p.rows), static_cast<int>(threads), 0, 0}, p, err);
    }
    const int64_t blocks = gw_ceil_div(p.rows * gw_ceil_div(p.width, PIECE), PIECE_THREADS / WARP);
    const launch_shape shape = {dim3(gw_min(blocks, GW_QUANTIZE_PEAKS)), PIECE_THREADS, 0, 0};
    const quantize_arguments arguments = {p, p.dynamic ? static_cast<float *>(call->workspace) : nullptr};
    if (p.dynamic)
        GW_TRY(launch(stream, find_peaks, shape, arguments, err));
    return launch(stream, convert_pieces, shape, arguments, err);
}
