#include "ops/log_mel.h"

#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* The scale is linear up to its knee, and logarithmic above. */
static const double knee_hertz = 1000, knee_mel = 15, mels_a_stretch = 27, stretch = 6.4;

static double edge_hertz(int32_t edge, int32_t bins)
{
    const double top = knee_mel + mels_a_stretch * log(GW_MEL_RATE / 2.0 / knee_hertz) / log(stretch);
    const double mel = top * edge / (bins + 1);
    return knee_hertz * (mel < knee_mel ? mel / knee_mel : pow(stretch, (mel - knee_mel) / mels_a_stretch));
}

void gw_mel_fill(gw_mel_tables *tables, gw_mel_band *bands, int32_t bins)
{
    const double turn = 2 * acos(-1);
    for (int i = 0; i < GW_MEL_FRAME; i++) {
        const double angle = turn * i / GW_MEL_FRAME;
        tables->hann[i] = (float)((1 - cos(angle)) / 2);
        tables->cosines[i] = (float)cos(angle);
        tables->sines[i] = (float)sin(angle);
    }
    int32_t used = 0;
    for (int32_t bin = 0; bin < bins; bin++) {
        const double low = edge_hertz(bin, bins), middle = edge_hertz(bin + 1, bins), high = edge_hertz(bin + 2, bins);
        gw_mel_band band = {.weights = used};
        for (int32_t frequency = 0; frequency < GW_MEL_FREQUENCIES; frequency++) {
            const double hertz = (double)frequency * GW_MEL_RATE / GW_MEL_FRAME;
            if (hertz <= low || hertz >= high)
                continue;
            if (band.count++ == 0)
                band.first = frequency;
            const double height = fmin((hertz - low) / (middle - low), (high - hertz) / (high - middle));
            tables->weights[used++] = (float)(height * 2 / (high - low));
        }
        bands[bin] = band;
    }
}

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_log_mel_problem *mel = &problem->log_mel;
    GW_TRY(gw_require_size("windows", mel->windows, err));
    GW_TRY(gw_require_size("frames", mel->frames, err));
    GW_TRY(gw_require_size("bins", mel->bins, err));
    GW_TRY(gw_require_size("windows times frames", mel->windows * mel->frames, err));
    GW_TRY(gw_require_present("tables", mel->tables, err));
    GW_TRY(gw_require_present("bands", mel->bands, err));
    GW_TRY(gw_require_present("samples", mel->samples, err));
    GW_TRY(gw_require_present("ranges", mel->ranges, err));
    GW_TRY(gw_require_present("features", mel->features, err));
    return gw_require_present("peaks", mel->peaks, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_log_mel_problem *mel = &problem->log_mel;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " frames, %" PRId64 " bins", mel->windows, mel->frames,
                   mel->bins);
}

static size_t workspace(const gw_device *device, const gw_problem *problem)
{
    (void)device;
    return (size_t)(problem->log_mel.windows * gw_mel_tiles(&problem->log_mel)) * sizeof(float);
}

static const gw_kernel kernels[] = {
    {.name = "cuda", .declines = gw_needs_gpu, .run = GW_IF_CUDA(gw_log_mel_cuda), .workspace = workspace},
    {.name = "cpu", .declines = gw_needs_cpu, .run = gw_log_mel_cpu, .workspace = workspace},
    {0},
};

const gw_op gw_log_mel_op = {"log_mel", validate, describe, kernels};
