/* Reasons, descriptors that can grow, and host memory. */
#include "base/memory.h"
#include "base/status.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void reasons_are_valid_utf8(void **state)
{
    (void)state;
    gw_error err;
    gw_error_set(&err, "%s", "\xC3\xA9 \xFF \xED\xA0\x80 \xC3");
    assert_string_equal(err.reason, "\xC3\xA9 ? ??? ?");
}

static void a_long_prefix_leaves_room_for_the_cause(void **state)
{
    (void)state;
    gw_error err;
    gw_error_set(&err, "the cause");
    gw_error_prefix(&err, "%2000s", "path");
    assert_non_null(strstr(err.reason, ": the cause"));
}

static void descriptors_may_be_older_or_newer(void **state)
{
    (void)state;
    size_t ours[3] = {sizeof ours, 10, 20};
    const size_t older[2] = {sizeof older, 11};
    size_t newer[4] = {sizeof newer, 12, 22, 0};
    assert_int_equal(gw_desc_read(ours, sizeof ours, older, "desc", NULL), GW_OK);
    assert_true(ours[0] == sizeof ours && ours[1] == 11 && ours[2] == 20);
    assert_int_equal(gw_desc_read(ours, sizeof ours, newer, "desc", NULL), GW_OK);
    assert_int_equal(ours[2], 22);
    newer[3] = 1;
    assert_int_equal(gw_desc_read(ours, sizeof ours, newer, "desc", NULL), GW_UNSUPPORTED);
    newer[0] = 0;
    assert_int_equal(gw_desc_read(ours, sizeof ours, newer, "desc", NULL), GW_INVALID);
}

static void sizes_that_overflow_fail_and_lose_nothing(void **state)
{
    (void)state;
    int *items = NULL;
    size_t capacity = 0;
    assert_null(gw_alloc(SIZE_MAX / 2 + 2, 2));
    assert_true(gw_reserve((void *)&items, &capacity, 3, sizeof *items));
    items[2] = 7;
    assert_false(gw_reserve((void *)&items, &capacity, SIZE_MAX / 2, sizeof *items));
    assert_int_equal(items[2], 7);
    gw_free(items);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasons_are_valid_utf8),
        cmocka_unit_test(a_long_prefix_leaves_room_for_the_cause),
        cmocka_unit_test(descriptors_may_be_older_or_newer),
        cmocka_unit_test(sizes_that_overflow_fail_and_lose_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
