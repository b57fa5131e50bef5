#include "cpu/kernels.h"
#include "cpu/tasks.h"

#include <math.h>

static void weigh_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_probability_problem *probability = &call->problem.probability;
    const float *logits = gw_matrix_at(probability->logits, row, 0);
    const int64_t width = gw_live_rows(probability->width, probability->live_width), target = probability->targets[row];
    probability->y[row] = 0;
    if (target < 0 || target >= width)
        return;
    float highest = -INFINITY;
    double total = 0;
    for (int64_t i = 0; i < width; i++)
        highest = logits[i] > highest ? logits[i] : highest;
    for (int64_t i = 0; i < width; i++)
        total += expf(logits[i] - highest);
    probability->y[row] = (float)(expf(logits[target] - highest) / total);
}

gw_status gw_probability_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_probability_problem *probability = &call->problem.probability;
    gw_run_items(stream, call, (gw_items){weigh_row, probability->rows, probability->width, 0});
    return GW_OK;
}
