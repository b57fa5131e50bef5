/* The life of an FP8 GEMM plan, as an engine's plugin leads it: made and profiled when the engine is built, stored with
 * the engine, then loaded and run for any number of tokens.
 *
 *     cc gemm.c $(pkg-config --cflags --libs godwit) -lm                 # on the CPU
 *     nvcc -DWITH_CUDA gemm.c $(pkg-config --cflags --libs godwit)       # on a GPU, if there is one */
#include <godwit/godwit.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { MAX_M = 16, N = 768, K = 1024 };

static gw_error err;
static void *stream; /* a cudaStream_t; NULL on the CPU */

static void require(int succeeded, const char *reason)
{
    if (succeeded)
        return;
    (void)fprintf(stderr, "gemm: %s\n", reason);
    exit(1);
}

static void check(gw_status status)
{
    require(status == GW_OK, err.reason);
}

/* Memory that both the host and the device reach, to keep this short. It lasts until the program ends. */
static void *allocate(size_t bytes)
{
    const size_t rounded = (bytes / GW_WORKSPACE_ALIGNMENT + 1) * GW_WORKSPACE_ALIGNMENT;
    void *block = NULL;
#ifdef WITH_CUDA
    if (stream)
        (void)cudaMallocManaged(&block, rounded, cudaMemAttachGlobal);
#endif
    if (!stream)
        block = aligned_alloc(GW_WORKSPACE_ALIGNMENT, rounded);
    require(block != NULL, "out of memory");
    return block;
}

static void wait_for_stream(void)
{
#ifdef WITH_CUDA
    require(!stream || cudaStreamSynchronize(stream) == cudaSuccess, "the GPU failed");
#endif
}

static gw_context *create_context(void)
{
    gw_context_desc desc;
    gw_context_desc_init(&desc, sizeof desc);
    desc.device = "cpu";
#ifdef WITH_CUDA
    if (gw_gpu_count(NULL) > 0 && cudaStreamCreate((cudaStream_t *)&stream) == cudaSuccess)
        desc.device = "cuda:0";
#endif
    gw_context *context;
    check(gw_context_create(&desc, &context, &err));
    return context;
}

/* FP32 rows, and the same in e4m3 with a scale for each. */
typedef struct matrix {
    float *exact, *scales;
    void *values;
} matrix;

static matrix random_matrix(size_t rows)
{
    static unsigned state;
    const matrix made = {allocate(rows * K * sizeof(float)), allocate(rows * sizeof(float)), allocate(rows * K)};
    for (size_t i = 0; i < rows * K; i++) {
        state = state * 1664525 + 1013904223;
        made.exact[i] = (float)(state >> 16) / 32768 - 1;
    }
    return made;
}

static void quantize(gw_context *context, matrix rows, int64_t count)
{
    gw_quantize_desc desc;
    gw_quantize_desc_init(&desc, sizeof desc);
    desc.rows = count;
    desc.width = K;
    desc.x = rows.exact;
    desc.y = rows.values;
    desc.scaling = GW_SCALE_ROW; /* needs no workspace */
    desc.dynamic_scales = rows.scales;
    desc.stream = stream;
    check(gw_quantize(context, &desc, &err));
}

/* When the engine is built. */
static void *build(gw_context *context, size_t *size)
{
    gw_gemm_desc desc;
    gw_gemm_desc_init(&desc, sizeof desc);
    desc.n = N;
    desc.k = K;
    desc.max_m = MAX_M;
    desc.x_dtype = desc.w_dtype = GW_E4M3;
    desc.y_dtype = GW_F32;
    desc.x_scaling = desc.w_scaling = GW_SCALE_ROW;
    desc.constant_weights = 1;

    gw_gemm_plan *plan;
    check(gw_gemm_plan_create(context, &desc, &plan, &err));
    check(gw_gemm_plan_profile(plan, NULL, &err));
    check(gw_gemm_plan_serialize(plan, NULL, 0, size, &err));
    void *bytes = malloc(*size);
    require(bytes != NULL, "out of memory");
    check(gw_gemm_plan_serialize(plan, bytes, *size, size, &err));
    gw_gemm_plan_destroy(plan);
    return bytes;
}

/* Of the FP8 product, against that of the FP32 rows. */
static double relative_error(const float *y, const float *x, const float *w, int64_t m)
{
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < m * N; i++) {
        double exact = 0;
        for (int64_t j = 0; j < K; j++)
            exact += (double)x[i / N * K + j] * w[i % N * K + j];
        errors += (y[i] - exact) * (y[i] - exact);
        squares += exact * exact;
    }
    return sqrt(errors / squares);
}

/* When the engine runs. */
static void serve(gw_context *context, const gw_gemm_plan *plan)
{
    const matrix x = random_matrix(MAX_M), w = random_matrix(N);
    quantize(context, w, N);
    wait_for_stream(); /* from here on the weights are constants */

    gw_gemm_args args;
    gw_gemm_args_init(&args, sizeof args);
    args.x = x.values;
    args.x_scale = x.scales;
    args.w = w.values;
    args.w_scale = w.scales;
    args.y = allocate(sizeof(float[MAX_M][N]));
    args.workspace_bytes = gw_gemm_plan_workspace(plan);
    args.workspace = allocate(args.workspace_bytes);
    args.stream = stream;

    static const int64_t batches[] = {1, 5, MAX_M};
    for (size_t i = 0; i < sizeof batches / sizeof *batches; i++) {
        /* These two calls allocate nothing and wait for nothing, so a CUDA graph can capture them. */
        args.m = batches[i];
        quantize(context, x, args.m);
        check(gw_gemm(plan, &args, &err));

        gw_gemm_kernel_info info = {.size = sizeof info};
        check(gw_gemm_explain(plan, &args, &info, &err));
        wait_for_stream();
        printf("m %2d: %s [%s] tuned at %.2f us; error %.2f%%\n", (int)args.m, info.kernel, info.tactic,
               info.microseconds, 100 * relative_error(args.y, x.exact, w.exact, args.m));
    }
}

int main(void)
{
    gw_context *context = create_context();
    size_t size;
    void *stored = build(context, &size);
    printf("On %s, the profiled plan takes %zu bytes.\n", gw_context_device(context), size);

    gw_gemm_plan *plan;
    check(gw_gemm_plan_load(context, stored, size, &plan, &err));
    free(stored);
    serve(context, plan);
    gw_gemm_plan_destroy(plan);
    gw_context_destroy(context);
    return 0;
}
