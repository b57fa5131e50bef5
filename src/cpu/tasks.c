#include "cpu/tasks.h"

/* A few microseconds of work: less is not worth sending to another core. */
enum { ELEMENTS_PER_TASK = 8192 };

typedef struct item_run {
    const gw_call *call;
    gw_items items;
    int64_t items_per_task;
} item_run;

static void run_task(void *context, int64_t task, int thread)
{
    const item_run *run = context;
    int64_t stride = gw_scratch_stride(run->items.scratch_floats);
    float *scratch = stride > 0 ? (float *)run->call->workspace + thread * stride : NULL;
    int64_t first = task * run->items_per_task, end = gw_min(first + run->items_per_task, run->items.count);
    for (int64_t item = first; item < end; item++)
        run->items.run(run->call, item, scratch);
}

void gw_run_items(const gw_stream *stream, const gw_call *call, gw_items items)
{
    item_run run = {call, items, gw_ceil_div(ELEMENTS_PER_TASK, gw_max(items.elements, 1))};
    gw_pool_run(stream->pool, gw_ceil_div(items.count, run.items_per_task), run_task, &run);
}
