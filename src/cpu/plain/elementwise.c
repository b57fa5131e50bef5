#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"
#include "problem/activation.h"

enum { CHUNK = 256 };

static float projected_addend(const gw_elementwise_problem *map, int64_t row)
{
    float values[CHUNK], product = 0;
    for (int64_t column = 0; column < map->addend_width; column += CHUNK) {
        int64_t count = gw_min(CHUNK, map->addend_width - column);
        gw_row_load(values, map->addend, row, column, count);
        product += gw_row_dot(values, map->projection + column, count);
    }
    return product;
}

static void map_row(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_elementwise_problem *map = &call->problem.elementwise;
    float values[CHUNK], others[CHUNK];
    if (map->projection)
        gw_row_fill(others, projected_addend(map, row), CHUNK);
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
        if (map->addend.data && !map->projection)
            gw_row_load(others, map->addend, row, column, count);
        if (map->addend.data)
            gw_row_add(values, 1, others, count);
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
