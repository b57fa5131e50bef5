/* Tasks write plain memory here on purpose: under ThreadSanitizer that checks the pool's ordering. */
#include "base/threads.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MOST_THREADS = 32, MOST_TASKS = 100, SECONDS_BEFORE_A_HANG = 120 };

typedef struct tally {
    int by_task[MOST_TASKS], by_thread[MOST_THREADS];
} tally;

static gw_pool *create(int threads)
{
    gw_pool *pool;
    assert_int_equal(gw_pool_create(threads, &pool, NULL), GW_OK);
    return pool;
}

static void count_task(void *context, int64_t index, int thread)
{
    tally *counts = context;
    counts->by_task[index]++;
    counts->by_thread[thread]++;
}

static bool runs_each_task_once(gw_pool *pool, int count)
{
    tally counts = {0};
    gw_pool_run(pool, count, count_task, &counts);
    int total = 0;
    for (int thread = 0; thread < gw_pool_threads(pool); thread++)
        total += counts.by_thread[thread];
    for (int index = 0; index < MOST_TASKS; index++)
        if (counts.by_task[index] != (index < count))
            return false;
    return total == count;
}

static void every_task_runs_once(void **state)
{
    (void)state;
    static const int sizes[] = {1, 2, 3, MOST_THREADS};
    assert_true(runs_each_task_once(NULL, MOST_TASKS));
    for (size_t i = 0; i < GW_COUNT(sizes); i++) {
        gw_pool *pool = create(sizes[i]);
        assert_int_equal(gw_pool_threads(pool), sizes[i]);
        for (int run = 0; run < 5000; run++)
            assert_true(runs_each_task_once(pool, run % MOST_TASKS));
        gw_pool_destroy(pool);
    }
}

typedef struct meeting {
    atomic_int absent;
    tally counts;
} meeting;

/* Ends only once every task has a thread of its own. Workers then linger, so that the caller has to sleep. */
static void meet(void *context, int64_t index, int thread)
{
    meeting *all = context;
    atomic_fetch_sub(&all->absent, 1);
    while (atomic_load(&all->absent) > 0)
        usleep(100);
    if (thread > 0)
        usleep(3000);
    count_task(&all->counts, index, thread);
}

static void sleeping_threads_are_woken(void **state)
{
    (void)state;
    enum { THREADS = 5 };
    gw_pool *pool = create(THREADS);
    for (int run = 0; run < 20; run++) {
        meeting all = {.absent = THREADS};
        gw_pool_run(pool, THREADS, meet, &all);
        for (int thread = 0; thread < THREADS; thread++)
            assert_int_equal(all.counts.by_thread[thread], 1);
        usleep((useconds_t)run * 100);
    }
    gw_pool_destroy(pool);
}

static void an_idle_pool_uses_no_processor(void **state)
{
    (void)state;
    gw_pool *pool = create(4);
    assert_true(runs_each_task_once(pool, MOST_TASKS));
    clock_t before = clock();
    usleep(300 * 1000);
    assert_true(clock() - before < CLOCKS_PER_SEC / 20);
    gw_pool_destroy(pool);
}

static void a_forked_child_works_alone(void **state)
{
    (void)state;
    gw_pool *pool = create(3);
    pid_t child = fork();
    if (child == 0) {
        alarm(SECONDS_BEFORE_A_HANG);
        bool correct = runs_each_task_once(pool, MOST_TASKS);
        gw_pool_destroy(pool);
        _exit(!correct);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    gw_pool_destroy(pool);
}

static void sizes_are_checked(void **state)
{
    (void)state;
    gw_error err;
    gw_pool *pool = create(0);
    assert_int_equal(gw_pool_threads(pool), gw_default_threads());
    gw_pool_destroy(pool);
    assert_int_equal(gw_pool_create(INT32_MAX, &pool, NULL), GW_INVALID);
    assert_int_equal(gw_pool_create(-1, &pool, &err), GW_INVALID);
    assert_non_null(strstr(err.reason, "threads is -1"));
    assert_null(pool);
    gw_pool_destroy(pool);
}

int main(void)
{
    alarm(SECONDS_BEFORE_A_HANG);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleeping_threads_are_woken),
        cmocka_unit_test(an_idle_pool_uses_no_processor),
        cmocka_unit_test(a_forked_child_works_alone),
        cmocka_unit_test(sizes_are_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
