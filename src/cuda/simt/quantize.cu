/* Conversion to e4m3.
 *
 * Work    A thread holds up to four octets of a row. For a row's dynamic scale, a block takes the row and reads it
 * once, if its threads can hold it. Otherwise warps stride over pieces of 1024 columns; for a tensor's dynamic scale a
 * first kernel leaves each block's peak in the workspace. Packed rows under one scale count as one long row. Shared  A
 * peak for each warp. */
#include "cuda/simt/elements.cuh"
#include "problem/alignment.h"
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

/* x / scale, rounded as a division is, without the division's slow path for zeros and its test for one. Quotients that
 * will saturate stop at 512. */
struct scaler {
    float scale, reciprocal, limit;

    __device__ __forceinline__ explicit scaler(float by) : scale(by), reciprocal(1 / by), limit(512 * by)
    {
    }

    /* Otherwise the steps could overflow or underflow. */
    __device__ __forceinline__ bool is_usable() const
    {
        return scale > 0x1p-60F && scale < 0x1p60F;
    }

    __device__ __forceinline__ float quotient(float x) const
    {
        const float size = fabsf(x) > limit ? limit : fabsf(x);
        const float rough = size * reciprocal;
        return copysignf(fmaf(fmaf(-rough, scale, size), reciprocal, rough), x);
    }
};

/* One thread's octets: from `first`, `step` columns apart. */
struct held_octets {
    int64_t row, first;
    int step;
    octet octets[HELD];

    __device__ __forceinline__ bool has(const gw_quantize_problem &p, int i) const
    {
        return first + i * step < p.width;
    }

    static __device__ __forceinline__ bool has_whole_octets(const gw_quantize_problem &p)
    {
        return p.width % OCTET == 0 && gw_rows_are_aligned(p.x) &&
               (reinterpret_cast<uintptr_t>(p.y.data) | p.y.stride) % OCTET == 0;
    }

    /* With no branch between the loads, all are in flight at once. */
    template <typename T>
    __device__ __forceinline__ void read_whole(const gw_quantize_problem &p)
    {
        const T *from = static_cast<const T *>(p.x.data) + row * p.x.stride + first;
        uint4 stored[HELD] = {};
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            if constexpr (IS_FP32<T>) {
                octets[i] = {};
                if (has(p, i))
                    read_eight(octets[i].values, from + i * step);
            } else if (has(p, i)) {
                stored[i] = *reinterpret_cast<const uint4 *>(from + i * step);
            }
        }
        if constexpr (!IS_FP32<T>) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                unpack_eight<T>(octets[i].values, stored[i]);
        }
    }

    __device__ __forceinline__ void read(const gw_quantize_problem &p)
    {
        if (p.x.dtype == GW_F32)
            read_whole<float>(p);
        else if (p.x.dtype == GW_F16)
            read_whole<f16>(p);
        else
            read_whole<bf16>(p);
    }

    /* Calls visit(column, value) for each element, where read() cannot serve. */
    template <typename Visit>
    __device__ __forceinline__ void one_by_one(const gw_quantize_problem &p, Visit visit) const
    {
#pragma unroll 1
        for (int i = 0; i < HELD * OCTET; i++) {
            const int64_t column = first + i / OCTET * step + i % OCTET;
            if (column < p.width)
                visit(column, read_element(p.x.data, p.x.dtype, row * p.x.stride + column));
        }
    }

    /* Leaves the octets held, where they are whole. */
    __device__ __forceinline__ float raise(const gw_quantize_problem &p, float peak)
    {
        if (!has_whole_octets(p)) {
            one_by_one(p, [&](int64_t, float value) { peak = gw_raise_peak(peak, value); });
            return peak;
        }
        read(p);
#pragma unroll
        for (int i = 0; i < HELD * OCTET; i++)
            peak = gw_raise_peak(peak, octets[i / OCTET].values[i % OCTET]);
        return peak;
    }

    __device__ __forceinline__ void convert(const gw_quantize_problem &p, float scale, bool is_held)
    {
        uint8_t *to = static_cast<uint8_t *>(p.y.data) + row * p.y.stride;
        if (!is_held && has_whole_octets(p))
            read(p);
        const scaler by(scale);
        if (!has_whole_octets(p) || !by.is_usable()) {
            one_by_one(p, [&](int64_t column, float value) {
                to[column] = __nv_cvt_float_to_fp8(value / scale, __NV_SATFINITE, __NV_E4M3);
            });
            return;
        }
#pragma unroll
        for (int i = 0; i < HELD && has(p, i); i++) {
            uint64_t bytes = 0;
#pragma unroll
            for (int j = 0; j < OCTET; j += 2) {
                const float2 pair = {by.quotient(octets[i].values[j]), by.quotient(octets[i].values[j + 1])};
                bytes |= static_cast<uint64_t>(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << 8 * j;
            }
            *reinterpret_cast<uint64_t *>(to + first + i * step) = bytes;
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
        const int64_t row = p.rows == 1 ? 0 : piece / across;
        held_octets held = {row, (piece - row * across) * PIECE + lane_index() * OCTET, WARP * OCTET};
        visit(held);
    }
}

__global__ void __launch_bounds__(PIECE_THREADS) find_peaks(const quantize_arguments a)
{
    wait_for_previous_kernel();
    admit_next_kernel();
    float peak = 0;
    for_each_piece(a.p, [&](held_octets &held) { peak = held.raise(a.p, peak); });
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
    for_each_piece(a.p, [&](held_octets &held) {
        held.convert(a.p, a.peaks ? found : a.p.scales[a.p.each_row ? held.row : 0], false);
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
        peak = held.raise(p, peak);
        if (held.first + HELD * step >= p.width)
            break;
    }
    const float scale = gw_scale_for_peak(peak_of_block(peak));
    if (threadIdx.x == 0)
        p.scales[blockIdx.x] = scale;
#pragma unroll 1
    for (bool is_held = true; held.first >= first; held.first -= HELD * step, is_held = false)
        held.convert(p, scale, is_held);
}

} // namespace

gw_status gw_quantize_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    gw_quantize_problem p = call->problem.quantize;
    if (!p.each_row && p.x.stride == p.width && p.y.stride == p.width) {
        p.width *= p.rows;
        p.rows = 1;
        p.x.stride = p.y.stride = 0;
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
