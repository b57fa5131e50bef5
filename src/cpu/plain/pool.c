#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

/* Rows `first` to `end - 1` of x, at least one, in a sequence that begins at row `start`. */
typedef struct token_span {
    int64_t start, first, end;
} token_span;

static void take_maximum(float *summary, const gw_pool_problem *pool, token_span span, float *row)
{
    gw_row_fill(summary, -INFINITY, pool->width);
    for (int64_t token = span.first; token < span.end; token++) {
        gw_row_load(row, pool->x, token, 0, pool->width);
        for (int64_t i = 0; i < pool->width; i++)
            summary[i] = row[i] > summary[i] || isnan(row[i]) ? row[i] : summary[i];
    }
}

static void take_mean(float *summary, const gw_pool_problem *pool, gw_pooling mode, token_span span, float *row)
{
    int64_t total_weight = 0;
    gw_row_fill(summary, 0, pool->width);
    for (int64_t token = span.first; token < span.end; token++) {
        int64_t weight = mode == GW_POOL_WEIGHTED_MEAN ? token - span.start + 1 : 1;
        gw_row_load(row, pool->x, token, 0, pool->width);
        gw_row_add(summary, (float)weight, row, pool->width);
        total_weight += weight;
    }
    float divisor = (float)total_weight;
    gw_row_divide(summary, mode == GW_POOL_MEAN_SQRT_LENGTH ? sqrtf(divisor) : divisor, pool->width);
}

static void pool_sequence(const gw_call *call, int64_t sequence, float *scratch)
{
    const gw_pool_problem *pool = &call->problem.pool;
    int64_t start = pool->offsets[sequence], width = pool->width;
    token_span span = {start, start + (pool->skip ? *pool->skip : 0), pool->offsets[sequence + 1]};
    float *summary = scratch, *row = scratch + width;
    for (int i = 0; i < pool->mode_count; i++) {
        gw_pooling mode = pool->modes[i];
        if (span.first >= span.end)
            gw_row_fill(summary, 0, width);
        else if (mode == GW_POOL_FIRST || mode == GW_POOL_LAST)
            gw_row_load(summary, pool->x, mode == GW_POOL_FIRST ? span.first : span.end - 1, 0, width);
        else if (mode == GW_POOL_MAX)
            take_maximum(summary, pool, span, row);
        else
            take_mean(summary, pool, mode, span, row);
        gw_row_store(pool->y, sequence, i * width, summary, width);
    }
}

size_t gw_pool_cpu_plain_workspace(const gw_device *device, const gw_problem *problem)
{
    return gw_scratch_bytes(device, 2 * problem->pool.width);
}

gw_status gw_pool_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_pool_problem *pool = &call->problem.pool;
    int64_t mean_length = pool->sequences > 0 ? pool->offsets[pool->sequences] / pool->sequences : 0;
    gw_run_items(stream, call, (gw_items){pool_sequence, pool->sequences, mean_length * pool->width, 2 * pool->width});
    return GW_OK;
}
