/* The ops that only speech needs. */
#include "harness.h"
#include "reference.h"

#include "ops/log_mel.h"

#include <math.h>

/* ---- Unfolding ---- */

static const struct {
    int64_t windows, frames, channels, step;
    bool channels_first;
    gw_placement placement;
} unfold_cases[] = {
    {1, 1, 1, 1, false, GW_PACKED},    {2, 70, 80, 1, true, GW_PACKED},    {3, 38, 136, 2, false, GW_PACKED},
    {2, 9, 13, 1, true, GW_UNALIGNED}, {2, 6, 21, 2, false, GW_UNALIGNED}, {3, 4, 264, 2, true, GW_GAPS},
};

static void unfolded(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_unfold_problem *p = &trial->forms[0].unfold;
    const int64_t rows = p->frames / p->step;
    const float *x = gw_host_values(trial, p->x.data) + row / rows * p->frames * p->channels;
    for (int64_t i = 0; i < GW_TAPS * p->channels; i++) {
        const int64_t channel = i / GW_TAPS, frame = row % rows * p->step + i % GW_TAPS - 1;
        const int64_t index = p->channels_first ? channel * p->frames + frame : frame * p->channels + channel;
        out[i] = gw_exactly(frame >= 0 && frame < p->frames ? x[index] : 0);
    }
}

static bool build_unfold(gw_trial *trial, int number)
{
    const int index = number / GW_CASE_TYPES;
    const gw_placement placement = unfold_cases[index].placement;
    gw_unfold_problem *p = &trial->forms[0].unfold;
    *p = (gw_unfold_problem){.windows = unfold_cases[index].windows,
                             .frames = unfold_cases[index].frames,
                             .channels = unfold_cases[index].channels,
                             .step = unfold_cases[index].step,
                             .channels_first = unfold_cases[index].channels_first};
    const gw_shape by_channel = {p->windows * p->channels, p->frames, GW_F32, placement};
    const gw_shape by_frame = {p->windows * p->frames, p->channels, gw_case_type(number), placement};
    const gw_shape x = p->channels_first ? by_channel : by_frame;
    const gw_shape y = {by_frame.rows / p->step, GW_TAPS * p->channels, by_frame.dtype, placement};
    gw_trial_note_placement(trial, placement);
    p->x = gw_random_input(trial, x, x.rows, (gw_spread){.radius = 2});
    p->y = gw_result(trial, y, y.rows, unfolded);
    return true;
}

const gw_suite gw_unfold_suite = {
    .op = &gw_unfold_op, .cases = GW_COUNT(unfold_cases) * GW_CASE_TYPES, .build_case = build_unfold};

/* ---- A token's probability ---- */

/* The width, and the live width. */
static const int32_t probability_cases[][2] = {{1, 1}, {203, 203}, {1030, 1025}, {51865, 50257}};

static void probabilities(const gw_trial *trial, int64_t only_row, gw_bounded *out)
{
    (void)only_row;
    const gw_probability_problem *p = &trial->forms[0].probability;
    const int32_t width = *gw_host_integers(trial, p->live_width);
    for (int64_t row = 0; row < p->rows; row++) {
        const float *logits = gw_host_values(trial, p->logits.data) + row * p->width;
        const int32_t target = gw_host_integers(trial, p->targets)[row];
        double total = 0;
        for (int32_t i = 0; i < width; i++)
            total += exp((double)logits[i]);
        const double value = target >= 0 && target < width ? exp((double)logits[target]) / total : 0;
        /* A difference of up to 16 is rounded in each exponent, and no sum is more than 64 terms deep. */
        out[row] = (gw_bounded){value, value * (2 * 16 + 64) * GW_FP32_STEP};
    }
}

static bool build_probability(gw_trial *trial, int number)
{
    const int32_t width = probability_cases[number][0], live = probability_cases[number][1];
    const int32_t targets[] = {0, live - 1, live, -1, live / 2};
    const int64_t rows = GW_COUNT(targets);
    const gw_shape logits = {rows, width, GW_F32, number % 2 ? GW_GAPS : GW_PACKED};
    trial->forms[0].probability =
        (gw_probability_problem){.rows = rows,
                                 .width = width,
                                 .live_width = gw_input_integers(trial, 1, &live),
                                 .logits = gw_random_input(trial, logits, rows, (gw_spread){.centre = 99, .radius = 8}),
                                 .targets = gw_input_integers(trial, rows, targets),
                                 .y = gw_result(trial, (gw_shape){1, rows, GW_F32, GW_PACKED}, 1, probabilities).data};
    return true;
}

const gw_suite gw_probability_suite = {
    .op = &gw_probability_op, .cases = GW_COUNT(probability_cases), .build_case = build_probability};

/* ---- Log-mel. The bank is the op's own here; the Python tests compare that with transformers'. ---- */

enum { MOST_WINDOWS = 3, MOST_BINS = 128 };

static const struct {
    int64_t windows, frames;
    int32_t bins;
    gw_mel_range ranges[MOST_WINDOWS];
} mel_cases[] = {
    {1, 1, 80, {{1, -INFINITY}}},
    {3, 19, 128, {{19, -INFINITY}, {9, 7.5F}, {0, -20}}},
    {2, 40, 13, {{40, 8}, {39, -INFINITY}}},
};

typedef struct mel_details {
    gw_mel_tables tables;
    gw_mel_band bands[MOST_BINS];
    const gw_mel_range *ranges;
} mel_details;

/* Of one frame, `stride` apart. A transform's rounding is relative to the whole frame, not to a frequency. */
static void expect_logarithms(const mel_details *details, const float *samples, int64_t bins, gw_bounded *out,
                              int64_t stride)
{
    const double turn = 2 * acos(-1) / GW_MEL_FRAME;
    gw_bounded powers[GW_MEL_FREQUENCIES];
    for (int k = 0; k < GW_MEL_FREQUENCIES; k++) {
        double real = 0, imaginary = 0, squares = 0;
        for (int n = 0; n < GW_MEL_FRAME; n++) {
            const double x = samples[n] * (1 - cos(turn * n)) / 2;
            real += x * cos(turn * n * k);
            imaginary += x * sin(turn * n * k);
            squares += x * x;
        }
        const double size = hypot(real, imaginary), slack = GW_MEL_RADIX * GW_FP32_STEP * sqrt(squares);
        powers[k] = (gw_bounded){size * size, slack * (2 * size + slack)};
    }
    for (int64_t bin = 0; bin < bins; bin++) {
        const gw_mel_band band = details->bands[bin];
        gw_bounded energy = gw_exactly(0);
        for (int i = 0; i < band.count; i++)
            energy = gw_expect_sum(energy, gw_expect_product(powers[band.first + i],
                                                             gw_exactly(details->tables.weights[band.weights + i])));
        const double logarithm = log10(fmax(energy.value, 1e-10));
        out[bin * stride] =
            (gw_bounded){logarithm, logarithm - log10(fmax(energy.value - energy.error, 1e-10)) + 16 * GW_FP32_STEP};
    }
}

static void expect_window(gw_trial *trial, int64_t window)
{
    const gw_log_mel_problem *p = &trial->forms[0].log_mel;
    const mel_details *details = trial->details;
    const float *samples = gw_host_values(trial, p->samples) + window * gw_mel_samples(p->frames);
    const int64_t count = p->bins * p->frames;
    gw_bounded *values = gw_trial_alloc(trial, count, sizeof *values), peak = {details->ranges[window].peak, 0};
    for (int64_t frame = 0; frame < p->frames; frame++)
        expect_logarithms(details, samples + frame * GW_MEL_HOP, p->bins, values + frame, p->frames);
    for (int64_t i = 0; i < count; i++)
        peak = values[i].value > peak.value ? values[i] : peak;
    for (int64_t i = 0; i < count; i++) {
        const gw_bounded feature = {(fmax(values[i].value, peak.value - 8) + 4) / 4,
                                    (values[i].error + peak.error) / 4};
        values[i] = i % p->frames < details->ranges[window].frames ? feature : gw_exactly(0);
    }
    trial->expected[window] = values;
    trial->statistics[0].expected[window] = peak;
}

static void expect_features(gw_trial *trial)
{
    for (int64_t window = 0; window < trial->forms[0].log_mel.windows; window++)
        expect_window(trial, window);
}

static bool build_mel(gw_trial *trial, int number)
{
    const int64_t windows = mel_cases[number].windows, frames = mel_cases[number].frames, bins = mel_cases[number].bins;
    const gw_shape samples = {windows, gw_mel_samples(frames), GW_F32, GW_PACKED};
    mel_details *details = gw_trial_alloc(trial, 1, sizeof *details);
    gw_mel_fill(&details->tables, details->bands, (int32_t)bins);
    details->ranges = mel_cases[number].ranges;
    trial->details = details;
    trial->expect = expect_features;
    trial->forms[0].log_mel = (gw_log_mel_problem){
        .windows = windows,
        .frames = frames,
        .bins = bins,
        .tables = gw_input_words(trial, 1, sizeof details->tables / 4, &details->tables)->matrix.data,
        .bands = gw_input_words(trial, 1, bins * (int64_t)sizeof(gw_mel_band) / 4, details->bands)->matrix.data,
        .samples = gw_random_input(trial, samples, windows, (gw_spread){.radius = 1}).data,
        .ranges = gw_input_words(trial, 1, windows * (int64_t)sizeof(gw_mel_range) / 4, details->ranges)->matrix.data,
        .features = gw_result(trial, (gw_shape){windows, bins * frames, GW_F32, GW_PACKED}, windows, NULL).data,
        .peaks = gw_statistic_buffer(trial, windows)->matrix.data};
    return true;
}

const gw_suite gw_log_mel_suite = {.op = &gw_log_mel_op, .cases = GW_COUNT(mel_cases), .build_case = build_mel};
