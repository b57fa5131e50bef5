#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"
#include "problem/quantize_scale.h"

enum { CHUNK = 256 };

static float raise_by_row(float peak, const gw_quantize_problem *quantize, int64_t row)
{
    float values[CHUNK];
    for (int64_t column = 0; column < quantize->width; column += CHUNK) {
        int64_t count = gw_min(CHUNK, quantize->width - column);
        gw_row_load(values, quantize->x, row, column, count);
        for (int64_t i = 0; i < count; i++)
            peak = gw_raise_peak(peak, values[i]);
    }
    return peak;
}

static void find_peak_of_part(const gw_call *call, int64_t part, float *scratch)
{
    (void)scratch;
    float peak = 0;
    for (int64_t row = part; row < call->problem.quantize.rows; row += GW_QUANTIZE_PEAKS)
        peak = raise_by_row(peak, &call->problem.quantize, row);
    ((float *)call->workspace)[part] = peak;
}

static void find_tensor_scale(const gw_stream *stream, const gw_call *call)
{
    const gw_quantize_problem *quantize = &call->problem.quantize;
    int64_t parts = gw_min(quantize->rows, GW_QUANTIZE_PEAKS);
    gw_run_items(stream, call, (gw_items){find_peak_of_part, parts, quantize->rows / parts * quantize->width, 0});
    float peak = 0;
    for (int64_t part = 0; part < parts; part++)
        peak = gw_raise_peak(peak, ((const float *)call->workspace)[part]);
    quantize->scales[0] = gw_scale_for_peak(peak);
}

static void convert_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_quantize_problem *quantize = &call->problem.quantize;
    if (quantize->dynamic && quantize->each_row)
        quantize->scales[row] = gw_scale_for_peak(raise_by_row(0, quantize, row));
    float values[CHUNK];
    for (int64_t column = 0; column < quantize->width; column += CHUNK) {
        int64_t count = gw_min(CHUNK, quantize->width - column);
        gw_row_load(values, quantize->x, row, column, count);
        gw_row_divide(values, quantize->scales[quantize->each_row ? row : 0], count);
        gw_row_store(quantize->y, row, column, values, count);
    }
}

gw_status gw_quantize_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_quantize_problem *quantize = &call->problem.quantize;
    if (quantize->dynamic && !quantize->each_row)
        find_tensor_scale(stream, call);
    gw_run_items(stream, call, (gw_items){convert_row, quantize->rows, quantize->width, 0});
    return GW_OK;
}
