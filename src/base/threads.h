/* A pool of worker threads for the CPU kernels. One thread at a time may use a pool. */
#pragma once

#include "base/status.h"

GW_BEGIN_C

typedef struct gw_pool gw_pool;

/* The processors that this process may use, given its affinity and its container's quota. */
int gw_default_threads(void);

/* The control groups' quota in processors, rounded up, or INT_MAX. The paths are /proc/self/cgroup, /sys/fs/cgroup. */
int gw_quota_processors(const char *membership, const char *mount);

gw_status gw_check_threads(int64_t threads, gw_error *err);

/* `threads` counts the calling thread; 0 asks for the default. */
gw_status gw_pool_create(int threads, gw_pool **out, gw_error *err);
void gw_pool_destroy(gw_pool *pool);

/* A NULL pool is the calling thread alone. */
int gw_pool_threads(const gw_pool *pool);

/* Runs task(context, index, thread) for every index below `count`, and returns when all are done.
 * `thread` is below gw_pool_threads(), and no two running tasks share it. */
typedef void (*gw_task_fn)(void *context, int64_t index, int thread);
void gw_pool_run(gw_pool *pool, int64_t count, gw_task_fn task, void *context);

GW_END_C
