/* The default thread count, against control groups laid out in a temporary folder. */
#include "base/threads.h"

#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static char root[PATH_MAX / 2];

static int make_root(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR");
    snprintf(root, sizeof root, "%s/godwit-cgroup-XXXXXX", temporary ? temporary : "/tmp");
    return mkdtemp(root) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(void **state)
{
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path + strlen(root) + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0);
    assert_true(file && fclose(file) == 0);
}

static int quota(void)
{
    char membership[PATH_MAX];
    snprintf(membership, sizeof membership, "%s/membership", root);
    return gw_quota_processors(membership, root);
}

static void version_2_takes_the_tightest_ancestor(void **state)
{
    (void)state;
    put("membership", "0::/pods/one\n");
    put("pods/one/cpu.max", "max 100000\n");
    put("pods/other/cpu.max", "100000 100000\n");
    assert_int_equal(quota(), INT_MAX);
    put("pods/one/cpu.max", "800000 100000\n");
    assert_int_equal(quota(), 8);
    put("pods/cpu.max", "250000 100000\n");
    assert_int_equal(quota(), 3);
    put("cpu.max", "1000 100000\n");
    assert_int_equal(quota(), 1);
}

static void version_1_follows_the_cpu_controller(void **state)
{
    (void)state;
    put("membership", "5:cpuset:/other\n4:cpuacct,cpu:/job\n0::/\n");
    put("cpu/other/cpu.cfs_quota_us", "50000\n");
    put("cpu/other/cpu.cfs_period_us", "50000\n");
    put("cpu/job/cpu.cfs_quota_us", "-1\n");
    put("cpu/job/cpu.cfs_period_us", "50000\n");
    assert_int_equal(quota(), INT_MAX);
    put("cpu/job/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(quota(), 4);
}

static void a_container_sees_its_group_at_the_top(void **state)
{
    (void)state;
    put("membership", "3:cpu,cpuacct:/docker/0123abcd\n");
    put("cpu/cpu.cfs_quota_us", "150000\n");
    put("cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(quota(), 2);
}

static void missing_or_malformed_files_set_no_limit(void **state)
{
    (void)state;
    static const char *const limits[] = {"", "100000", "100000 0", "-5 -5", "99999999999999999999999 1"};
    assert_int_equal(quota(), INT_MAX);
    put("membership", "nonsense\n1:cpu\n\n0::/");
    for (size_t i = 0; i < GW_COUNT(limits); i++) {
        put("cpu.max", limits[i]);
        assert_int_equal(quota(), INT_MAX);
    }
}

static void the_default_follows_affinity(void **state)
{
    (void)state;
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    assert_in_range(gw_default_threads(), 1, CPU_COUNT(&allowed));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(gw_default_threads(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(version_2_takes_the_tightest_ancestor, make_root, remove_root),
        cmocka_unit_test_setup_teardown(version_1_follows_the_cpu_controller, make_root, remove_root),
        cmocka_unit_test_setup_teardown(a_container_sees_its_group_at_the_top, make_root, remove_root),
        cmocka_unit_test_setup_teardown(missing_or_malformed_files_set_no_limit, make_root, remove_root),
        cmocka_unit_test(the_default_follows_affinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
