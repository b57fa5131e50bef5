#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"
#include "problem/activation.h"

enum { CHUNK = 256 };

static void map_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_elementwise_problem *map = &call->problem.elementwise;
    float values[CHUNK], others[CHUNK];
    for (int64_t column = 0; column < map->width; column += CHUNK) {
        int64_t count = gw_min(CHUNK, map->width - column);
        gw_row_load(values, map->x, row, column, count);
        if (map->activation != GW_IDENTITY)
            for (int64_t i = 0; i < count; i++)
                values[i] = gw_activation_apply(map->activation, values[i]);
        if (map->gated) {
            gw_row_load(others, map->x, row, map->width + column, count);
            for (int64_t i = 0; i < count; i++)
                values[i] *= others[i];
        }
        if (map->addend.data) {
            gw_row_load(others, map->addend, row, column, count);
            gw_row_add(values, 1, others, count);
        }
        gw_row_store(map->y, row, column, values, count);
    }
}

gw_status gw_elementwise_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_elementwise_problem *map = &call->problem.elementwise;
    gw_run_items(stream, call, (gw_items){map_row, gw_live_rows(map->rows, map->live_rows), map->width, 0});
    return GW_OK;
}
