/* What only a caller in C can get right or wrong. tests/python covers the options. */
#include <godwit/godwit.h>

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum { QUERIES = 2, KEYS = 4, SIZE = 2 };

static gw_context *context;
static gw_error err;
static _Alignas(GW_WORKSPACE_ALIGNMENT) char workspace[1 << 20];

/* Every score is 0, so a result is the mean of the values that its query sees. */
static const float zeros[KEYS * SIZE], values[KEYS * SIZE] = {1, 10, 2, 20, 3, 30, 6, 60};

static gw_attention_desc attention_to(int64_t first_key, int64_t keys, float *out, float *lse)
{
    gw_attention_desc desc;
    gw_attention_desc_init(&desc, sizeof desc);
    desc.dtype = GW_F32;
    desc.q = gw_view_of(zeros, 1, QUERIES, 1, SIZE);
    desc.k = gw_view_of(zeros, 1, keys, 1, SIZE);
    desc.v = gw_view_of(values + first_key * SIZE, 1, keys, 1, SIZE);
    desc.out = gw_view_of(out, 1, QUERIES, 1, SIZE);
    desc.lse = gw_view_of(lse, 1, QUERIES, 1, 1);
    desc.workspace = workspace;
    desc.workspace_bytes = sizeof workspace;
    return desc;
}

static void assert_near(const float *got, const float *want, int count)
{
    for (int i = 0; i < count; i++)
        assert_true(fabsf(got[i] - want[i]) <= 1e-6f * want[i]);
}

static void the_selectors_workspace_is_enough_and_needed(void **state)
{
    (void)state;
    float out[QUERIES * SIZE] = {0};
    gw_attention_desc desc = attention_to(0, KEYS, GW_PLACEHOLDER, NULL);
    desc.causal = 1;
    desc.corner = GW_BOTTOM_RIGHT;
    gw_attention_choice choice = {.size = sizeof choice};
    assert_int_equal(gw_attention_select(context, &desc, &choice, &err), GW_OK);
    assert_in_range(choice.workspace_bytes, 1, sizeof workspace);

    desc.out.data = out;
    desc.workspace_bytes = choice.workspace_bytes - 1;
    assert_int_equal(gw_attention(context, &desc, &err), GW_INVALID);
    assert_non_null(strstr(err.reason, "workspace"));
    desc.workspace_bytes++;
    assert_int_equal(gw_attention(context, &desc, &err), GW_OK);
    assert_near(out, (float[]){2, 20, 3, 30}, QUERIES * SIZE);
}

static void parts_merge_in_place(void **state)
{
    (void)state;
    float outs[2][QUERIES * SIZE] = {{0}}, lses[2][QUERIES] = {{0}};
    const gw_attention_desc first = attention_to(0, 1, outs[0], lses[0]), rest = attention_to(1, 3, outs[1], lses[1]);
    assert_int_equal(gw_attention(context, &first, &err), GW_OK);
    assert_int_equal(gw_attention(context, &rest, &err), GW_OK);

    gw_attention_merge_desc merge;
    gw_attention_merge_desc_init(&merge, sizeof merge);
    merge.part_count = 2;
    merge.part_outs = (gw_view[]){first.out, rest.out};
    merge.part_lses = (gw_view[]){first.lse, rest.lse};
    merge.out = first.out;
    merge.lse = first.lse;
    merge.dtype = GW_F32;
    assert_int_equal(gw_attention_merge(context, &merge, &err), GW_OK);
    assert_near(outs[0], (float[]){3, 30, 3, 30}, QUERIES * SIZE);
    assert_near(lses[0], (float[]){logf(KEYS), logf(KEYS)}, QUERIES);
}

static void assert_refused(const gw_attention_desc *desc, const char *reason)
{
    gw_attention_choice choice = {.size = sizeof choice};
    assert_int_equal(gw_attention_select(context, desc, &choice, NULL), GW_INVALID);
    assert_int_equal(gw_attention(context, desc, &err), GW_INVALID);
    if (!strstr(err.reason, reason))
        fail_msg("\"%s\" lacks \"%s\"", err.reason, reason);
}

#define REFUSED(change, reason) (d = sound, (change), assert_refused(&d, reason))

static void wrong_descriptors_are_refused_by_call_and_selector_alike(void **state)
{
    (void)state;
    static const int32_t offsets[] = {0, 2};
    float out[QUERIES * SIZE], lse[QUERIES];
    const gw_attention_desc sound = attention_to(0, KEYS, out, lse);
    gw_attention_desc d;
    assert_refused(NULL, "needs a descriptor");
    REFUSED(d.size = 0, "gw_attention_desc_init");
    REFUSED(d.k.data = NULL, "k is missing");
    REFUSED(d.q.data = (char *)out + 1, "q is not aligned");
    REFUSED(d.dtype = GW_E4M3, "fp32, fp16 or bf16");
    REFUSED(d.v.strides[3] = 2, "the channels of v are 2 apart");
    REFUSED(d.k.strides[1] = -SIZE, "negative or too large");
    REFUSED(d.k.shape[1] = INT64_MAX, "an axis must have from 0");
    REFUSED(d.out.strides[1] = 1, "the strides of out make its elements overlap");
    REFUSED(d.lse.shape[1] = 1, "lse is [1, 1, 1, 1], but must be [1, 2, 1, 1]");
    REFUSED(d.q_offsets = d.kv_offsets = offsets, "packed tokens need their number");
    REFUSED(d.beams = 4, "0 without");
    REFUSED(memset(&d.corner, 0xff, sizeof d.corner), "corner is -1");
    REFUSED((d.relative_bias = values, d.relative_reach = -1), "reach is -1");
}

static int open_context(void **state)
{
    (void)state;
    gw_context_desc desc;
    gw_context_desc_init(&desc, sizeof desc);
    desc.device = "cpu";
    desc.threads = 2;
    return gw_context_create(&desc, &context, &err);
}

static int close_context(void **state)
{
    (void)state;
    gw_context_destroy(context);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_selectors_workspace_is_enough_and_needed),
                                       cmocka_unit_test(parts_merge_in_place),
                                       cmocka_unit_test(wrong_descriptors_are_refused_by_call_and_selector_alike)};
    return cmocka_run_group_tests(tests, open_context, close_context);
}
