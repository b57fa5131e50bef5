#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

static void normalise_row(const gw_call *call, int64_t row, float *values)
{
    const gw_norm_problem *norm = &call->problem.norm;
    gw_row_load(values, norm->x, row, 0, norm->width);
    if (norm->kind == GW_LAYER_NORM) {
        gw_row_layer_norm(values, norm->norm, norm->width);
    } else if (norm->kind == GW_RMS_NORM) {
        float scale = 1 / sqrtf(gw_row_dot(values, values, norm->width) / (float)norm->width + norm->norm.epsilon);
        for (int64_t i = 0; i < norm->width; i++)
            values[i] = values[i] * scale * norm->norm.gain[i];
    } else {
        float length = sqrtf(gw_row_dot(values, values, norm->width));
        gw_row_divide(values, length < norm->norm.epsilon ? norm->norm.epsilon : length, norm->width);
    }
    gw_row_store(norm->y, row, 0, values, norm->width);
}

size_t gw_norm_cpu_plain_workspace(const gw_device *device, const gw_problem *problem)
{
    return gw_scratch_bytes(device, problem->norm.width);
}

gw_status gw_norm_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_norm_problem *norm = &call->problem.norm;
    int64_t rows = gw_live_rows(norm->rows, norm->live_rows);
    gw_run_items(stream, call, (gw_items){normalise_row, rows, norm->width, norm->width});
    return GW_OK;
}
