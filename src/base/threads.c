/* Tasks are tickets, numbered on from one run to the next and claimed one at a time. A run waits for its tickets, not
 * for the workers: one that is asleep, descheduled or lost in a fork holds nothing up unless it is inside a task. */
#include "base/threads.h"

#include "base/limits.h"
#include "base/memory.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    CACHE_LINE = 64,
    SPINS_A_ROUND = 64,
    /* Spans the end of another thread's task. A yield to a busy neighbour costs a whole time slice. */
    UNYIELDING_NANOSECONDS = 50 * 1000,
    /* Spans the gaps between a model's kernels, since waking a thread costs as much as a small one. */
    SPIN_NANOSECONDS = 500 * 1000
};

/* A count that only rises, and that threads can wait on. */
typedef struct counter {
    alignas(CACHE_LINE) _Atomic int64_t value;
    atomic_int sleepers;
    atomic_uint wakeups; /* the futex */
} counter;

typedef struct worker {
    gw_pool *pool;
    pthread_t handle;
    int thread;
} worker;

struct gw_pool {
    counter issued, finished;
    alignas(CACHE_LINE) _Atomic int64_t claimed;

    /* The current run. A worker reads these only while it holds a ticket, when they cannot change. */
    gw_task_fn task; /* NULL tells a worker to leave */
    void *context;
    int64_t first_ticket;

    alignas(CACHE_LINE) int threads;
    pid_t process;
    worker workers[];
};

static int64_t now_nanoseconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static bool spin_until(counter *count, int64_t target)
{
    for (int spin = 0; spin < SPINS_A_ROUND; spin++) {
        if (atomic_load(&count->value) >= target)
            return true;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    return false;
}

static void sleep_until(counter *count, int64_t target)
{
    atomic_fetch_add(&count->sleepers, 1);
    for (;;) {
        unsigned wakeups = atomic_load(&count->wakeups);
        if (atomic_load(&count->value) >= target)
            break;
        syscall(SYS_futex, &count->wakeups, FUTEX_WAIT_PRIVATE, wakeups, NULL, NULL, 0);
    }
    atomic_fetch_sub(&count->sleepers, 1);
}

static void wait_until(counter *count, int64_t target)
{
    if (spin_until(count, target))
        return;
    for (int64_t start = now_nanoseconds(), waited = 0; waited < SPIN_NANOSECONDS; waited = now_nanoseconds() - start) {
        /* Where threads outnumber cores, the one that we wait for may need this one. */
        if (waited > UNYIELDING_NANOSECONDS)
            sched_yield();
        if (spin_until(count, target))
            return;
    }
    sleep_until(count, target);
}

static void advance(counter *count, int64_t amount, int threads_to_wake)
{
    atomic_fetch_add(&count->value, amount);
    if (atomic_load(&count->sleepers) == 0)
        return;
    atomic_fetch_add(&count->wakeups, 1);
    syscall(SYS_futex, &count->wakeups, FUTEX_WAKE_PRIVATE, threads_to_wake, NULL, NULL, 0);
}

/* On failure, *ticket is the one to wait for. */
static bool claim(gw_pool *pool, int64_t *ticket)
{
    *ticket = atomic_load(&pool->claimed);
    while (*ticket < atomic_load(&pool->issued.value))
        if (atomic_compare_exchange_weak(&pool->claimed, ticket, *ticket + 1))
            return true;
    return false;
}

static void *work(void *argument)
{
    const worker *self = argument;
    gw_pool *pool = self->pool;
    for (;;) {
        int64_t ticket, done = 0;
        for (; claim(pool, &ticket); done++) {
            if (!pool->task)
                return NULL;
            pool->task(pool->context, ticket - pool->first_ticket, self->thread);
        }
        if (done > 0)
            advance(&pool->finished, done, 1);
        wait_until(&pool->issued, ticket + 1);
    }
}

static void issue(gw_pool *pool, int64_t count, gw_task_fn task, void *context)
{
    pool->task = task;
    pool->context = context;
    pool->first_ticket = atomic_load(&pool->issued.value);
    advance(&pool->issued, count, (int)gw_min(count, pool->threads));
}

void gw_pool_run(gw_pool *pool, int64_t count, gw_task_fn task, void *context)
{
    if (gw_pool_threads(pool) == 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    issue(pool, count, task, context);
    int64_t ticket, done = 0;
    for (; claim(pool, &ticket); done++)
        task(context, ticket - pool->first_ticket, 0);
    atomic_fetch_add(&pool->finished.value, done);
    wait_until(&pool->finished, pool->first_ticket + count);
}

/* Returns an errno. Workers block the signals that a program sends, which belong to its own threads. */
static int start_workers(gw_pool *pool, int threads)
{
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    int failure = 0;
    while (pool->threads < threads && !failure) {
        worker *next = &pool->workers[pool->threads - 1];
        *next = (worker){.pool = pool, .thread = pool->threads};
        failure = pthread_create(&next->handle, NULL, work, next);
        pool->threads += !failure;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure;
}

gw_status gw_check_threads(int64_t threads, gw_error *err)
{
    if (threads >= 0 && threads <= GW_MAX_THREADS)
        return GW_OK;
    return GW_FAIL(err, GW_INVALID, "threads is %lld, and must be from 1 to %d, or 0 for the default",
                   (long long)threads, GW_MAX_THREADS);
}

gw_status gw_pool_create(int threads, gw_pool **out, gw_error *err)
{
    *out = NULL;
    GW_TRY(gw_check_threads(threads, err));
    if (threads == 0)
        threads = gw_default_threads();
    gw_pool *pool = gw_alloc_aligned(sizeof *pool + (size_t)(threads - 1) * sizeof(worker));
    if (!pool)
        return GW_OUT_OF_MEMORY(err);
    memset(pool, 0, sizeof *pool);
    pool->threads = 1;
    pool->process = getpid();
    int failure = start_workers(pool, threads);
    if (failure) {
        char cause[128];
        gw_pool_destroy(pool);
        return GW_FAIL(err, GW_NO_MEMORY, "cannot start %d threads: %s; ask for fewer", threads,
                       strerror_r(failure, cause, sizeof cause));
    }
    *out = pool;
    return GW_OK;
}

void gw_pool_destroy(gw_pool *pool)
{
    /* A forked child has no workers to stop. */
    if (pool && pool->process == getpid()) {
        issue(pool, pool->threads - 1, NULL, NULL);
        for (int i = 0; i < pool->threads - 1; i++)
            pthread_join(pool->workers[i].handle, NULL);
    }
    gw_free(pool);
}

int gw_pool_threads(const gw_pool *pool)
{
    return pool ? pool->threads : 1;
}
