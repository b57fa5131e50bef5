/* Every device must give the same bits, so the cases compare bit patterns: those of y, or of the dynamic scales. */
#include "harness.h"

#include <math.h>
#include <string.h>

typedef struct quantize_case {
    int64_t rows, width;
    gw_placement placement;
} quantize_case;

static const quantize_case cases[] = {{1, 1, GW_PACKED},     {1, 12, GW_PACKED},    {8, 1280, GW_PACKED},
                                      {5, 1031, GW_PACKED},  {7, 64, GW_UNALIGNED}, {200, 776, GW_GAPS},
                                      {2, 70001, GW_PACKED}, {70000, 2, GW_GAPS},   {140, 2056, GW_PACKED},
                                      {3, 70000, GW_PACKED}, {1, 16, GW_PACKED}};

typedef enum quantize_form { STATIC_VALUES, DYNAMIC_VALUES, DYNAMIC_SCALES, FORMS } quantize_form;

enum { VARIANTS = 2 * FORMS };

/* The first row of a static case, whose scale is 1. Past the largest value come ties and the smallest values. */
static const float awkward[] = {448, 464, 465, 1000, -1000, INFINITY, NAN, 17, 19, 0x1p-10f, 0x3p-10f, -0.0f};

static float nearest_e4m3(float value)
{
    if (isnan(value))
        return NAN;
    double magnitude = fmin(fabsf(value), 448);
    double step = magnitude < 0x1p-6 ? 0x1p-9 : exp2(floor(log2(magnitude)) - 3);
    return (float)copysign(rint(magnitude / step) * step, value);
}

static float dynamic_scale(const float *values, int64_t count)
{
    double peak = 0;
    for (int64_t i = 0; i < count; i++)
        peak = isfinite(values[i]) ? fmax(peak, fabsf(values[i])) : peak;
    return peak > 0 ? (float)(peak / 448) : 1;
}

static void build(gw_trial *trial, gw_shape shape, bool each_row, quantize_form form)
{
    gw_quantize_problem *quantize = &trial->forms[0].quantize;
    *quantize = (gw_quantize_problem){shape.rows, shape.width, .each_row = each_row, .dynamic = form != STATIC_VALUES};
    gw_trial_note_placement(trial, shape.placement);
    const int64_t count = shape.rows * shape.width, scale_count = each_row ? shape.rows : 1;
    float *x = gw_random_values(trial, shape, shape.rows, (gw_spread){.radius = 700, .by_row = true});
    memcpy(x, awkward, (size_t)gw_min(shape.width, GW_COUNT(awkward)) * sizeof *x);
    if (shape.rows > 2)
        memset(x + 2 * shape.width, 0, (size_t)shape.width * sizeof *x);
    if (shape.rows > 1)
        x[count - 1] = -3000;
    quantize->x = gw_input(trial, shape, x);

    const gw_shape column = {scale_count, 1, GW_F32, GW_PACKED};
    float *scales = gw_random_values(trial, column, scale_count, (gw_spread){.centre = 3, .radius = 2});
    scales[0] = 1;
    for (int64_t i = 0; i < scale_count && quantize->dynamic; i++)
        scales[i] = dynamic_scale(x + i * shape.width, count / scale_count);
    const gw_matrix right_scales = gw_input(trial, column, scales);

    shape.dtype = GW_E4M3;
    if (form == DYNAMIC_SCALES) {
        trial->source = &trial->buffers[trial->buffer_count - 1];
        quantize->scales = gw_result(trial, column, scale_count, NULL).data;
        quantize->y = gw_output_buffer(trial, shape)->matrix;
        return;
    }
    float *y = gw_trial_alloc(trial, count, sizeof *y);
    for (int64_t i = 0; i < count; i++)
        y[i] = nearest_e4m3(x[i] / scales[each_row ? i / shape.width : 0]);
    gw_input(trial, shape, y);
    trial->source = &trial->buffers[trial->buffer_count - 1];
    quantize->scales = quantize->dynamic ? gw_output_buffer(trial, column)->matrix.data : right_scales.data;
    quantize->y = gw_result(trial, shape, shape.rows, NULL);
}

static bool build_case(gw_trial *trial, int number)
{
    const int index = number / VARIANTS;
    const gw_shape shape = {cases[index].rows, cases[index].width, gw_case_type(number + index),
                            cases[index].placement};
    build(trial, shape, number % 2, number % VARIANTS / 2);
    return true;
}

/* With dynamic scales. An element counts as one operation. */
static double build_bench(gw_trial *trial, const gw_bench_request *request)
{
    const gw_shape shape = {request->sizes[0], request->sizes[1], request->dtype, GW_PACKED};
    build(trial, shape, request->gemm.row_scales, DYNAMIC_VALUES);
    return (double)(shape.rows * shape.width);
}

const gw_suite gw_quantize_suite = {.op = &gw_quantize_op,
                                    .cases = GW_COUNT(cases) * VARIANTS,
                                    .build_case = build_case,
                                    .sizes = 2,
                                    .default_shapes = "8x4096,4096x4096",
                                    .build_bench = build_bench};
