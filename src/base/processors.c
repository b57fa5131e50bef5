/* How many processors this process may use. */
#include "base/threads.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Reads up to two numbers from the start of a file. One that is missing, or is a word such as "max", reads as 0. */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2])
{
    char path[PATH_MAX], text[64], *rest;
    numbers[0] = numbers[1] = 0;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return;
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    if (fgets(text, sizeof text, file)) {
        numbers[0] = strtoll(text, &rest, 10);
        numbers[1] = strtoll(rest, NULL, 10);
    }
    (void)fclose(file);
}

static int64_t processors_for(int64_t quota, int64_t period)
{
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

static int64_t quota_of_group(const char *folder)
{
    int64_t v2[2], v1_quota[2], v1_period[2];
    read_numbers(folder, "cpu.max", v2);
    read_numbers(folder, "cpu.cfs_quota_us", v1_quota);
    read_numbers(folder, "cpu.cfs_period_us", v1_period);
    return gw_min(processors_for(v2[0], v2[1]), processors_for(v1_quota[0], v1_period[0]));
}

/* Every ancestor limits a group. The walk also serves a container that sees its own group at the top of the mount. */
static int64_t quota_of_lineage(const char *mount, const char *hierarchy, char *group)
{
    int64_t least = INT_MAX;
    for (char *end = strchrnul(group, '\n'); end; end = strrchr(group, '/')) {
        char folder[PATH_MAX];
        *end = '\0';
        if (snprintf(folder, sizeof folder, "%s/%s%s", mount, hierarchy, group) < (int)sizeof folder)
            least = gw_min(least, quota_of_group(folder));
    }
    return least;
}

int gw_quota_processors(const char *membership, const char *mount)
{
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT_MAX;
    int64_t least = INT_MAX;
    /* A line is "id:controllers:/group". Version 1 has a folder or link for each controller; 2 names none. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        if (*controllers == '\0')
            least = gw_min(least, quota_of_lineage(mount, "", group));
        for (char *rest, *name = strtok_r(controllers, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
            if (strcmp(name, "cpu") == 0)
                least = gw_min(least, quota_of_lineage(mount, name, group));
    }
    (void)fclose(file);
    return (int)least;
}

int gw_default_threads(void)
{
    cpu_set_t allowed;
    int64_t processors =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)gw_max(1, gw_min(processors, gw_quota_processors("/proc/self/cgroup", "/sys/fs/cgroup")));
}
