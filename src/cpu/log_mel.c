/* Frames lie across the lanes of the compiler's own vectors, of a size that every processor has. */
#include "cpu/kernels.h"
#include "cpu/tasks.h"

enum { LANES = 4 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));

typedef struct complex_lanes {
    lanes real, imaginary;
} complex_lanes;

static void read_frames(const gw_log_mel_problem *mel, const float *samples, int64_t count, lanes *frames)
{
    for (int n = 0; n < GW_MEL_FRAME; n++)
        for (int lane = 0; lane < LANES; lane++)
            frames[n][lane] = mel->tables->hann[n] * samples[gw_min(lane, count - 1) * GW_MEL_HOP + n];
}

static void first_stage(const gw_mel_tables *tables, const lanes *frames, complex_lanes (*partial)[GW_MEL_RADIX])
{
    for (int r = 0; r < GW_MEL_RESIDUES; r++) {
        for (int b = 0; b < GW_MEL_RADIX; b++) {
            lanes real = {0}, imaginary = {0};
            for (int a = 0, angle = 0; a < GW_MEL_RADIX; a++, angle = gw_mel_advance(angle, GW_MEL_RADIX * r)) {
                real += frames[GW_MEL_RADIX * a + b] * tables->cosines[angle];
                imaginary -= frames[GW_MEL_RADIX * a + b] * tables->sines[angle];
            }
            partial[r][b] = (complex_lanes){real, imaginary};
            if (r > 0 && 2 * r < GW_MEL_RADIX)
                partial[GW_MEL_RADIX - r][b] = (complex_lanes){real, -imaginary};
        }
    }
}

static void second_stage(const gw_mel_tables *tables, complex_lanes (*partial)[GW_MEL_RADIX], lanes *powers)
{
    for (int k = 0; k < GW_MEL_FREQUENCIES; k++) {
        const complex_lanes *y = partial[k % GW_MEL_RADIX];
        lanes real = {0}, imaginary = {0};
        for (int b = 0, angle = 0; b < GW_MEL_RADIX; b++, angle = gw_mel_advance(angle, k)) {
            real += y[b].real * tables->cosines[angle] + y[b].imaginary * tables->sines[angle];
            imaginary += y[b].imaginary * tables->cosines[angle] - y[b].real * tables->sines[angle];
        }
        powers[k] = real * real + imaginary * imaginary;
    }
}

/* For a vector of frames from `first` on. Returns the highest. */
static float take_logarithms(const gw_log_mel_problem *mel, int64_t window, int64_t first)
{
    const int64_t count = gw_min(LANES, mel->frames - first);
    lanes frames[GW_MEL_FRAME], powers[GW_MEL_FREQUENCIES];
    complex_lanes partial[GW_MEL_RADIX][GW_MEL_RADIX];
    read_frames(mel, mel->samples + window * gw_mel_samples(mel->frames) + first * GW_MEL_HOP, count, frames);
    first_stage(mel->tables, frames, partial);
    second_stage(mel->tables, partial, powers);

    float peak = -INFINITY;
    for (int64_t bin = 0; bin < mel->bins; bin++) {
        const gw_mel_band band = mel->bands[bin];
        float *logarithms = mel->features + (window * mel->bins + bin) * mel->frames + first;
        lanes energy = {0};
        for (int i = 0; i < band.count; i++)
            energy += powers[band.first + i] * mel->tables->weights[band.weights + i];
        for (int64_t lane = 0; lane < count; lane++) {
            logarithms[lane] = gw_mel_logarithm(energy[lane]);
            peak = logarithms[lane] > peak ? logarithms[lane] : peak;
        }
    }
    return peak;
}

static void transform_tile(const gw_call *call, int64_t item, float *scratch)
{
    (void)scratch;
    const gw_log_mel_problem *mel = &call->problem.log_mel;
    const int64_t window = item / gw_mel_tiles(mel), first = item % gw_mel_tiles(mel) * GW_MEL_TILE;
    float peak = -INFINITY;
    for (int64_t frame = first; frame < gw_min(first + GW_MEL_TILE, mel->frames); frame += LANES)
        peak = fmaxf(peak, take_logarithms(mel, window, frame));
    ((float *)call->workspace)[item] = peak;
}

static void scale_band(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_log_mel_problem *mel = &call->problem.log_mel;
    const int64_t live = mel->ranges[row / mel->bins].frames;
    const float peak = mel->peaks[row / mel->bins];
    float *features = mel->features + row * mel->frames;
    for (int64_t frame = 0; frame < mel->frames; frame++)
        features[frame] = frame < live ? gw_mel_feature(features[frame], peak) : 0;
}

gw_status gw_log_mel_cpu(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_log_mel_problem *mel = &call->problem.log_mel;
    const int64_t tiles = gw_mel_tiles(mel);
    const float *tile_peaks = call->workspace;
    gw_run_items(stream, call,
                 (gw_items){transform_tile, mel->windows * tiles, (int64_t)GW_MEL_TILE * GW_MEL_FRAME, 0});
    for (int64_t window = 0; window < mel->windows; window++) {
        mel->peaks[window] = mel->ranges[window].peak;
        for (int64_t tile = 0; tile < tiles; tile++)
            mel->peaks[window] = fmaxf(mel->peaks[window], tile_peaks[window * tiles + tile]);
    }
    gw_run_items(stream, call, (gw_items){scale_band, mel->windows * mel->bins, mel->frames, 0});
    return GW_OK;
}
