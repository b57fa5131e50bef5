/* A GEMM plan's life, through the public calls, on the fastest device present. */
#include "base/device.h"
#include "base/tensor.h"
#include "scratch.h"

#include <godwit/gemm.h>

#include <math.h>
#include <stdlib.h>

enum { MAX_M = 40, N = 96, K = 256, WORKSPACE = 1 << 26 };

/* Small whole numbers, so that every kernel's result is exact. */
typedef struct operands {
    uint8_t x[MAX_M][K], w[N][K];
    float y[MAX_M + 1][N];
    _Alignas(256) char workspace[WORKSPACE];
} operands;

static gw_device device;
static gw_stream stream;
static operands *memory;
static gw_error err, notice;

static float x_at(int row, int i)
{
    return (float)((row * 7 + i * i) % 5 - 2);
}

static float w_at(int row, int i)
{
    return (float)((row * 3 + i * (row + 1)) % 7 - 3);
}

static int set_up(void **state)
{
    if (gw_device_find("auto", NULL, NULL, &device, &err) || gw_stream_create(&device, &stream, &err) ||
        gw_mapped_alloc(&device, sizeof *memory, (void **)&memory, &err))
        return 1;
    for (int i = 0; i < MAX_M * K; i++)
        gw_narrow(&memory->x[i / K][i % K], GW_E4M3, &(float){x_at(i / K, i % K)}, 1);
    for (int i = 0; i < N * K; i++)
        gw_narrow(&memory->w[i / K][i % K], GW_E4M3, &(float){w_at(i / K, i % K)}, 1);
    return scratch_create(state);
}

static int tear_down(void **state)
{
    gw_mapped_free(&device, memory);
    gw_stream_destroy(&stream);
    return scratch_remove(state);
}

static void keep_notice(void *user, const char *message)
{
    (void)user;
    gw_error_set(&notice, "%s", message);
}

static gw_context *context_with(const char *tactic_file)
{
    gw_context_desc desc;
    gw_context_desc_init(&desc, sizeof desc);
    desc.tactic_file = tactic_file;
    desc.warning = keep_notice;
    notice.reason[0] = '\0';
    gw_context *context;
    assert_int_equal(gw_context_create(&desc, &context, &err), GW_OK);
    return context;
}

static gw_gemm_desc usual_desc(void)
{
    gw_gemm_desc desc;
    gw_gemm_desc_init(&desc, sizeof desc);
    desc.n = N;
    desc.k = K;
    desc.min_m = 2;
    desc.max_m = MAX_M;
    desc.y_dtype = GW_F32;
    desc.constant_weights = 1;
    desc.prefetch_ratio = 0.25F;
    return desc;
}

static gw_gemm_plan *usual_plan(gw_context *context)
{
    const gw_gemm_desc desc = usual_desc();
    gw_gemm_plan *plan;
    assert_int_equal(gw_gemm_plan_create(context, &desc, &plan, &err), GW_OK);
    return plan;
}

static gw_gemm_args args_for(const gw_gemm_plan *plan, int64_t m)
{
    gw_gemm_args args;
    gw_gemm_args_init(&args, sizeof args);
    args.m = m;
    args.x = memory->x;
    args.w = memory->w;
    args.y = memory->y;
    args.alpha = 0.5;
    args.workspace = memory->workspace;
    args.workspace_bytes = gw_gemm_plan_workspace(plan);
    args.stream = stream.cuda;
    assert_true(args.workspace_bytes <= WORKSPACE);
    return args;
}

static gw_gemm_kernel_info kernel_for(const gw_gemm_plan *plan, int64_t m)
{
    const gw_gemm_args args = args_for(plan, m);
    gw_gemm_kernel_info info = {.size = sizeof info};
    assert_int_equal(gw_gemm_explain(plan, &args, &info, &err), GW_OK);
    return info;
}

static void assert_right_at_every_m(const gw_gemm_plan *plan)
{
    for (int m = 2; m <= MAX_M; m++) {
        const gw_gemm_args args = args_for(plan, m);
        memset(memory->y, 0xFF, sizeof memory->y);
        assert_int_equal(gw_gemm(plan, &args, &err), GW_OK);
        assert_int_equal(gw_stream_wait(&stream, &err), GW_OK);
        for (int i = 0; i < m * N; i++) {
            float sum = 0;
            for (int j = 0; j < K; j++)
                sum += x_at(i / N, j) * w_at(i % N, j);
            assert_true(memory->y[i / N][i % N] == sum / 2);
        }
        assert_true(isnan(memory->y[m][0]));
    }
}

static char *serialized(const gw_gemm_plan *plan, size_t *size)
{
    static char bytes[1 << 16];
    assert_int_equal(gw_gemm_plan_serialize(plan, NULL, 0, size, &err), GW_OK);
    assert_int_equal(gw_gemm_plan_serialize(plan, bytes, *size - 1, size, &err), GW_INVALID);
    assert_int_equal(gw_gemm_plan_serialize(plan, bytes, *size, size, &err), GW_OK);
    bytes[*size] = '\0';
    return bytes;
}

static void assert_same_tuning(const gw_gemm_plan *a, const gw_gemm_plan *b)
{
    for (int m = 2; m <= MAX_M; m++) {
        const gw_gemm_kernel_info of_a = kernel_for(a, m), of_b = kernel_for(b, m);
        assert_string_equal(of_a.kernel, of_b.kernel);
        assert_string_equal(of_a.tactic, of_b.tactic);
        assert_true(of_a.microseconds > 0 && fabs(of_a.microseconds - of_b.microseconds) < 0.01);
    }
}

static void a_profile_outlasts_its_plan(void **state)
{
    (void)state;
    const char *file = scratch_write_text("tactics.json", "");
    gw_context *builder = context_with(""), *server = context_with(file);
    gw_gemm_plan *plan = usual_plan(builder), *loaded;
    const size_t workspace = gw_gemm_plan_workspace(plan);
    assert_right_at_every_m(plan);
    assert_true(kernel_for(plan, 7).microseconds == 0);
    assert_int_equal(gw_gemm_plan_profile(plan, NULL, &err), GW_OK);
    assert_int_equal(gw_gemm_plan_workspace(plan), workspace);
    assert_int_equal(gw_context_save_tactics(builder, file, &err), GW_OK);

    size_t size;
    char *bytes = serialized(plan, &size);
    assert_int_equal(gw_gemm_plan_load(server, bytes, size, &loaded, &err), GW_OK);
    assert_right_at_every_m(loaded);
    gw_gemm_desc found = {.size = sizeof found}, wanted = usual_desc();
    gw_gemm_plan_describe(loaded, &found);
    assert_memory_equal(&found, &wanted, sizeof found);
    gw_gemm_plan *heirs[] = {loaded, usual_plan(builder), usual_plan(server)};
    for (size_t i = 0; i < GW_COUNT(heirs); i++) {
        assert_same_tuning(plan, heirs[i]);
        gw_gemm_plan_destroy(heirs[i]);
    }
    assert_string_equal(notice.reason, "");

    *strstr(bytes, device.description) = '?';
    assert_int_equal(gw_gemm_plan_load(server, bytes, size, &loaded, &err), GW_OK);
    assert_reason(&notice, "its tactics are dropped");
    assert_true(kernel_for(loaded, 7).microseconds == 0);
    assert_right_at_every_m(loaded);
    gw_gemm_plan_destroy(loaded);
    gw_gemm_plan_destroy(plan);
    gw_context_destroy(builder);
    gw_context_destroy(server);
}

static void damaged_bytes_are_refused(void **state)
{
    (void)state;
    gw_context *context = context_with("");
    gw_gemm_plan *plan = usual_plan(context), *loaded;
    size_t size;
    char *bytes = serialized(plan, &size);
    for (size_t cut = 0; cut < size; cut++) {
        assert_int_equal(gw_gemm_plan_load(context, bytes, cut, &loaded, &err), GW_BAD_FILE);
        assert_null(loaded);
    }
    strstr(bytes, "\"k\"")[1] = 'j';
    assert_int_equal(gw_gemm_plan_load(context, bytes, size, &loaded, &err), GW_BAD_FILE);
    assert_reason(&err, "k is 0");
    gw_gemm_plan_destroy(plan);
    gw_context_destroy(context);
}

static void a_stored_plan_of_version_1_loads(void **state)
{
    (void)state;
    static const char bytes[] = "{\"format\": \"godwit-gemm-plan\", \"version\": 1, \"devices\": [], \"min_m\": 2,"
                                " \"problem\": {\"m\": 40, \"n\": 96, \"k\": 256, \"x_dtype\": \"e4m3\","
                                " \"w_dtype\": \"e4m3\", \"y_dtype\": \"fp32\"}}";
    gw_context *context = context_with("");
    gw_gemm_plan *plan;
    assert_int_equal(gw_gemm_plan_load(context, bytes, sizeof bytes - 1, &plan, &err), GW_OK);
    assert_right_at_every_m(plan);
    gw_gemm_plan_destroy(plan);
    gw_context_destroy(context);
}

#define REFUSE_DESC(change, words)                                                                                     \
    do {                                                                                                               \
        gw_gemm_desc desc = usual_desc();                                                                              \
        desc.change;                                                                                                   \
        assert_int_equal(gw_gemm_plan_create(context, &desc, &plan, &err), GW_INVALID);                                \
        assert_reason(&err, words);                                                                                    \
    } while (0)

#define REFUSE_ARGS(change, words)                                                                                     \
    do {                                                                                                               \
        gw_gemm_args args = args_for(plan, 4);                                                                         \
        args.change;                                                                                                   \
        assert_int_equal(gw_gemm(plan, &args, &err), GW_INVALID);                                                      \
        assert_reason(&err, words);                                                                                    \
    } while (0)

static void bad_requests_are_named(void **state)
{
    (void)state;
    gw_context *context = context_with("");
    gw_gemm_plan *plan;
    REFUSE_DESC(size = 0, "gw_gemm_desc_init");
    REFUSE_DESC(n = 1LL << 32, "n is 4294967296");
    REFUSE_DESC(min_m = MAX_M + 1, "min_m is 41");
    REFUSE_DESC(w_dtype = GW_F16, "w is fp16");
    REFUSE_DESC(y_dtype = GW_E4M3, "the type of y");
    REFUSE_DESC(overlap_ratio = 1.5F, "overlap_ratio is 1.5");
    REFUSE_DESC(prefetch_ratio = NAN, "prefetch_ratio is nan");

    plan = usual_plan(context);
    REFUSE_ARGS(m = 1, "m is 1, and the plan is for 2 to 40");
    REFUSE_ARGS(w = NULL, "w is missing");
    REFUSE_ARGS(bias = memory->y[9], "bias is given");
    REFUSE_ARGS(y = (char *)memory->y + 2, "y must start on a multiple of 4");
    REFUSE_ARGS(y = memory->x, "y is also an input");
    REFUSE_ARGS(x_stride = 0, "a stride of 0");
    REFUSE_ARGS(alpha = 1e300, "alpha is inf");
    if (device.kind == GW_CPU) {
        REFUSE_ARGS(workspace_bytes = 8, "the workspace has 8 bytes");
        REFUSE_ARGS(workspace = memory->workspace + 4, "multiple of 64");
        REFUSE_ARGS(stream = memory, "the context's device is the CPU");
    }
    gw_gemm_plan_destroy(plan);
    gw_context_destroy(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_profile_outlasts_its_plan),
        cmocka_unit_test(damaged_bytes_are_refused),
        cmocka_unit_test(a_stored_plan_of_version_1_loads),
        cmocka_unit_test(bad_requests_are_named),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
