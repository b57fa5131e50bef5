/* Whisper's features, in two kernels: the logarithms, and their scaling against the window's peak.
 *
 * Work    The first gives a block a tile of frames. A thread keeps to one frame, and strides over each stage's results.
 *         The second gives a block one band of one window, and each finds the peak among the tiles' own.
 * Shared  The tile's windowed samples, whose place the powers take later; the first stage's results; the angles.
 *         Frames are innermost, so the lanes that share an angle read neighbouring words. */
#include "cuda/block.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int FRAME_THREADS = THREADS / GW_MEL_TILE;

struct arguments {
    gw_log_mel_problem p;
    float *tile_peaks;
};

struct tile_memory {
    float values[GW_MEL_FRAME][GW_MEL_TILE];
    float2 partial[GW_MEL_RADIX][GW_MEL_RESIDUES][GW_MEL_TILE];
    float2 angles[GW_MEL_FRAME]; /* cosine and sine */
    float peaks[THREADS / WARP];
};

__device__ __forceinline__ float2 first_stage(const tile_memory &shared, int r, int b, int frame)
{
    float2 sum = {};
#pragma unroll
    for (int a = 0, angle = 0; a < GW_MEL_RADIX; a++, angle = gw_mel_advance(angle, GW_MEL_RADIX * r)) {
        const float sample = shared.values[GW_MEL_RADIX * a + b][frame];
        sum.x += sample * shared.angles[angle].x;
        sum.y -= sample * shared.angles[angle].y;
    }
    return sum;
}

__device__ __forceinline__ float power_at(const tile_memory &shared, int k, int frame)
{
    const bool mirrored = k % GW_MEL_RADIX >= GW_MEL_RESIDUES;
    const int r = mirrored ? GW_MEL_RADIX - k % GW_MEL_RADIX : k % GW_MEL_RADIX;
    float2 sum = {};
#pragma unroll
    for (int b = 0, angle = 0; b < GW_MEL_RADIX; b++, angle = gw_mel_advance(angle, k)) {
        const float2 y = shared.partial[b][r][frame];
        const float2 w = shared.angles[angle];
        const float imaginary = mirrored ? -y.y : y.y;
        sum.x += y.x * w.x + imaginary * w.y;
        sum.y += imaginary * w.x - y.x * w.y;
    }
    return sum.x * sum.x + sum.y * sum.y;
}

__global__ void __launch_bounds__(THREADS) take_logarithms(const arguments a)
{
    __shared__ tile_memory shared;
    const gw_log_mel_problem &p = a.p;
    const int64_t window = blockIdx.x / gw_mel_tiles(&p);
    const int frame = static_cast<int>(threadIdx.x) % GW_MEL_TILE;
    const int own = static_cast<int>(threadIdx.x) / GW_MEL_TILE;
    const int64_t position = blockIdx.x % gw_mel_tiles(&p) * GW_MEL_TILE + frame;
    const float *samples = p.samples + window * gw_mel_samples(p.frames) + gw_min(position, p.frames - 1) * GW_MEL_HOP;
    wait_for_previous_kernel();
    admit_next_kernel();
    for (int n = static_cast<int>(threadIdx.x); n < GW_MEL_FRAME; n += THREADS)
        shared.angles[n] = {p.tables->cosines[n], p.tables->sines[n]};
    for (int n = own; n < GW_MEL_FRAME; n += FRAME_THREADS)
        shared.values[n][frame] = p.tables->hann[n] * samples[n];
    __syncthreads();
    for (int i = own; i < GW_MEL_RESIDUES * GW_MEL_RADIX; i += FRAME_THREADS)
        shared.partial[i % GW_MEL_RADIX][i / GW_MEL_RADIX][frame] =
            first_stage(shared, i / GW_MEL_RADIX, i % GW_MEL_RADIX, frame);
    __syncthreads();
    for (int k = own; k < GW_MEL_FREQUENCIES; k += FRAME_THREADS)
        shared.values[k][frame] = power_at(shared, k, frame);
    __syncthreads();

    float peak = -INFINITY;
    for (int bin = own; bin < p.bins && position < p.frames; bin += FRAME_THREADS) {
        const gw_mel_band band = p.bands[bin];
        float energy = 0;
        for (int i = 0; i < band.count; i++)
            energy += shared.values[band.first + i][frame] * p.tables->weights[band.weights + i];
        const float logarithm = gw_mel_logarithm(energy);
        p.features[(window * p.bins + bin) * p.frames + position] = logarithm;
        peak = fmaxf(peak, logarithm);
    }
    peak = block_max(peak, shared.peaks);
    if (threadIdx.x == 0)
        a.tile_peaks[blockIdx.x] = peak;
}

__global__ void __launch_bounds__(THREADS) scale_band(const arguments a)
{
    __shared__ float partial[THREADS / WARP];
    const gw_log_mel_problem &p = a.p;
    const int64_t window = blockIdx.x / p.bins;
    const int64_t tiles = gw_mel_tiles(&p);
    float *features = p.features + blockIdx.x * p.frames;
    wait_for_previous_kernel();
    admit_next_kernel();
    const gw_mel_range range = p.ranges[window];
    float peak = range.peak;
    for (int64_t tile = threadIdx.x; tile < tiles; tile += THREADS)
        peak = fmaxf(peak, a.tile_peaks[window * tiles + tile]);
    peak = block_max(peak, partial);
    for (int64_t frame = threadIdx.x; frame < p.frames; frame += THREADS)
        features[frame] = frame < range.frames ? gw_mel_feature(features[frame], peak) : 0;
    if (threadIdx.x == 0 && blockIdx.x % p.bins == 0)
        p.peaks[window] = peak;
}

} // namespace

gw_status gw_log_mel_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const arguments a = {call->problem.log_mel, static_cast<float *>(call->workspace)};
    GW_TRY(launch(stream, take_logarithms, {dim3(a.p.windows * gw_mel_tiles(&a.p)), THREADS, 0, 0}, a, err));
    return launch(stream, scale_band, {dim3(a.p.windows * a.p.bins), THREADS, 0, 0}, a, err);
}
