/* GPUs, through the static CUDA runtime, which loads the driver only when it is first called. */
#include "base/device_gpu.h"
#include "base/memory.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MAX_GPUS = 64, OLDEST_SM = 75, OLDEST_DRIVER = CUDART_VERSION >= 13000 ? 580 : 525 };

/* What gw_gpu_enter() returns in place of an index. */
enum { NOTHING_TO_RESTORE = -1, NO_CONTEXT = -2 };

static gw_gpu_census census;

/* The driver's cuCtxGetCurrent and cuCtxSetCurrent. */
static int (*get_context)(void **context);
static int (*set_context)(void *context);

gw_status gw_cuda_check(int cuda_error, const char *doing, gw_error *err)
{
    if (cuda_error == cudaSuccess)
        return GW_OK;
    /* Otherwise the next launch would report this failure as its own. */
    (void)cudaGetLastError();
    if (cuda_error == cudaErrorMemoryAllocation)
        return GW_FAIL(err, GW_NO_MEMORY, "out of GPU memory while %s", doing);
    gw_status status = cuda_error == cudaErrorNoKernelImageForDevice ? GW_UNSUPPORTED : GW_DEVICE_FAULT;
    return GW_FAIL(err, status, "CUDA failed while %s: %s (%s)", doing, cudaGetErrorString((cudaError_t)cuda_error),
                   cudaGetErrorName((cudaError_t)cuda_error));
}

/* For clean-up, which has nobody to report to. */
static void ignore(cudaError_t error)
{
    if (error != cudaSuccess)
        (void)cudaGetLastError();
}

static void explain_no_gpu(cudaError_t error)
{
    int driver = 0;
    ignore(cudaDriverGetVersion(&driver));
    if (error == cudaSuccess || error == cudaErrorNoDevice) {
        gw_error_set(&census.why_none, "the NVIDIA driver shows no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES");
    } else if (driver == 0 || error == cudaErrorStubLibrary) {
        gw_error_set(&census.why_none, "no NVIDIA driver is installed");
    } else if (error == cudaErrorInsufficientDriver) {
        census.driver_failed = true;
        gw_error_set(&census.why_none,
                     "the NVIDIA driver serves CUDA %d.%d, and this build uses CUDA %d: install driver %d or newer",
                     driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, OLDEST_DRIVER);
    } else {
        census.driver_failed = true;
        (void)gw_cuda_check(error, "starting the driver", &census.why_none);
    }
}

static void find_driver_function(const char *name, void *function)
{
    void *address = NULL;
    ignore(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, NULL));
    memcpy(function, (void *)&address, sizeof address);
}

static void take_census(void)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    ignore(error);
    if (error != cudaSuccess || count == 0) {
        explain_no_gpu(error);
        return;
    }
    census.count = (int)gw_min(count, MAX_GPUS);
    find_driver_function("cuCtxGetCurrent", (void *)&get_context);
    find_driver_function("cuCtxSetCurrent", (void *)&set_context);
}

const gw_gpu_census *gw_gpu_take_census(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, take_census);
    return &census;
}

static gw_status read_properties(int index, gw_device *out, gw_error *err)
{
    struct cudaDeviceProp properties;
    GW_TRY(gw_cuda_check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties", err));
    *out = (gw_device){.kind = GW_CUDA,
                       .index = index,
                       .sm = properties.major * 10 + properties.minor,
                       .processors = properties.multiProcessorCount,
                       .max_shared_bytes = (int)properties.sharedMemPerBlockOptin,
                       .memory_bytes = (int64_t)properties.totalGlobalMem};
    (void)snprintf(out->name, sizeof out->name, "cuda:%d", index);
    (void)snprintf(out->description, sizeof out->description, "%.127s", properties.name);
    return GW_OK;
}

gw_status gw_gpu_describe(int index, gw_device *out, gw_error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static gw_device known[MAX_GPUS];

    (void)pthread_mutex_lock(&lock);
    gw_status status = known[index].kind == GW_CUDA ? GW_OK : read_properties(index, &known[index], err);
    *out = known[index];
    (void)pthread_mutex_unlock(&lock);
    if (status == GW_OK && out->sm < OLDEST_SM)
        return GW_FAIL(err, GW_UNSUPPORTED, "%s (%s) has compute capability %d.%d, and Godwit needs 7.5 or more",
                       out->name, out->description, out->sm / 10, out->sm % 10);
    return status;
}

/* A thread that had no context gets none back: selecting its nominal device, 0, would take hundreds of megabytes on a
 * GPU that nobody asked for. */
int gw_gpu_enter(int index)
{
    void *context = NULL;
    int previous = index == 0 ? NOTHING_TO_RESTORE : NO_CONTEXT;
    if (!get_context || !set_context || (get_context(&context) == 0 && context)) {
        ignore(cudaGetDevice(&previous));
        if (previous == index)
            return NOTHING_TO_RESTORE;
    }
    ignore(cudaSetDevice(index));
    return previous;
}

void gw_gpu_leave(int previous)
{
    if (previous >= 0)
        ignore(cudaSetDevice(previous));
    else if (previous == NO_CONTEXT && set_context)
        (void)set_context(NULL);
}

/* Entering cannot report that a GPU is full or taken, so whatever creates something on it selects it once more. */
gw_status gw_gpu_alloc(int index, size_t bytes, bool mapped, void **out, gw_error *err)
{
    int previous = gw_gpu_enter(index);
    cudaError_t error = cudaSetDevice(index);
    if (error == cudaSuccess)
        error =
            mapped ? cudaHostAlloc(out, bytes, cudaHostAllocMapped | cudaHostAllocPortable) : cudaMalloc(out, bytes);
    char doing[96];
    (void)snprintf(doing, sizeof doing, "allocating %.1f MiB %s cuda:%d", (double)bytes / (1 << 20),
                   mapped ? "of pinned host memory for" : "on", index);
    gw_status status = gw_cuda_check(error, doing, err);
    gw_gpu_leave(previous);
    return status;
}

void gw_gpu_free(int index, void *block, bool mapped)
{
    int previous = gw_gpu_enter(index);
    ignore(mapped ? cudaFreeHost(block) : cudaFree(block));
    gw_gpu_leave(previous);
}

gw_status gw_gpu_stream_create(int index, void **out, gw_error *err)
{
    int previous = gw_gpu_enter(index);
    cudaStream_t stream = NULL;
    cudaError_t error = cudaSetDevice(index);
    if (error == cudaSuccess)
        error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    gw_gpu_leave(previous);
    *out = error == cudaSuccess ? stream : NULL;
    return gw_cuda_check(error, "creating a stream", err);
}

void gw_gpu_stream_destroy(int index, void *stream)
{
    int previous = gw_gpu_enter(index);
    ignore(cudaStreamDestroy(stream));
    gw_gpu_leave(previous);
}

gw_status gw_gpu_stream_wait(int index, void *stream, gw_error *err)
{
    int previous = gw_gpu_enter(index);
    cudaError_t error = cudaStreamSynchronize(stream);
    gw_gpu_leave(previous);
    return gw_cuda_check(error, "running kernels", err);
}

bool gw_gpu_stream_is_idle(int index, void *stream)
{
    int previous = gw_gpu_enter(index);
    cudaError_t error = cudaStreamQuery(stream);
    ignore(error);
    gw_gpu_leave(previous);
    return error != cudaErrorNotReady;
}

gw_status gw_gpu_stream_copy(int index, void *stream, void *to, const void *from, size_t bytes, gw_error *err)
{
    int previous = gw_gpu_enter(index);
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(stream);
    gw_gpu_leave(previous);
    return gw_cuda_check(error, "copying memory", err);
}

struct gw_recording {
    cudaGraphExec_t executable;
    int index;
};

/* CUDA 13 gave the plain names to the forms that take edge data. */
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphAddNode cudaGraphAddNode_v2
#endif

/* `status` is that of the launches. */
static gw_status end_capture(cudaStream_t stream, gw_status status, cudaGraph_t *graph, gw_error *err)
{
    cudaError_t error = cudaStreamEndCapture(stream, graph);
    if (status == GW_OK)
        return gw_cuda_check(error, "capturing a graph", err);
    ignore(error);
    return status;
}

/* NULL if nothing has been captured. One stream's nodes form a chain. */
static gw_status find_last_node(cudaStream_t stream, cudaGraphNode_t *last, gw_error *err)
{
    enum cudaStreamCaptureStatus capturing;
    const cudaGraphNode_t *nodes = NULL;
    const cudaGraphEdgeData *edges = NULL;
    size_t count = 0;
    GW_TRY(gw_cuda_check(cudaStreamGetCaptureInfo(stream, &capturing, NULL, NULL, &nodes, &edges, &count),
                         "capturing a graph", err));
    *last = count ? nodes[0] : NULL;
    return GW_OK;
}

static gw_status append_loop(cudaStream_t stream, cudaGraph_t graph, cudaGraphNode_t after, gw_loop_body_fn body,
                             void *context, gw_error *err)
{
    struct cudaGraphNodeParams loop;
    memset(&loop, 0, sizeof loop);
    loop.type = cudaGraphNodeTypeConditional;
    loop.conditional.type = cudaGraphCondTypeWhile;
    loop.conditional.size = 1;
    cudaGraphNode_t node;
    cudaError_t error =
        cudaGraphConditionalHandleCreate(&loop.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
    if (error == cudaSuccess)
        error = cudaGraphAddNode(&node, graph, &after, NULL, after ? 1 : 0, &loop);
    if (error == cudaSuccess)
        error = cudaStreamBeginCaptureToGraph(stream, loop.conditional.phGraph_out[0], NULL, NULL, 0,
                                              cudaStreamCaptureModeThreadLocal);
    GW_TRY(gw_cuda_check(error, "adding a loop to a graph", err));
    cudaGraph_t owned_by_node;
    return end_capture(stream, body(context, loop.conditional.handle, err), &owned_by_node, err);
}

/* Thread-local capture leaves other threads free to allocate meanwhile. */
static gw_status record(cudaStream_t stream, gw_enqueue_fn enqueue, gw_loop_body_fn body, void *context,
                        gw_recording *out, gw_error *err)
{
    cudaGraph_t graph = NULL;
    cudaGraphNode_t last = NULL;
    GW_TRY(gw_cuda_check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a graph", err));
    gw_status status = enqueue(context, err);
    if (status == GW_OK && body)
        status = find_last_node(stream, &last, err);
    status = end_capture(stream, status, &graph, err);
    if (status == GW_OK && body)
        status = append_loop(stream, graph, last, body, context, err);
    if (status == GW_OK)
        status = gw_cuda_check(cudaGraphInstantiate(&out->executable, graph, 0), "instantiating a graph", err);
    if (graph)
        ignore(cudaGraphDestroy(graph));
    if (status == GW_OK)
        status = gw_cuda_check(cudaGraphUpload(out->executable, stream), "uploading a graph", err);
    return status;
}

gw_status gw_stream_record_loop(const gw_stream *stream, gw_enqueue_fn enqueue, gw_loop_body_fn body, void *context,
                                gw_recording **out, gw_error *err)
{
    *out = NULL;
    if (stream->device->kind != GW_CUDA)
        return GW_FAIL(err, GW_UNSUPPORTED, "only a GPU's stream can be recorded");
    gw_recording *recording = gw_alloc(1, sizeof *recording);
    if (!recording)
        return GW_OUT_OF_MEMORY(err);
    recording->index = stream->device->index;
    int previous = gw_gpu_enter(recording->index);
    gw_status status = record(stream->cuda, enqueue, body, context, recording, err);
    gw_gpu_leave(previous);
    if (status == GW_OK)
        *out = recording;
    else
        gw_recording_destroy(recording);
    return status;
}

gw_status gw_stream_replay(const gw_stream *stream, const gw_recording *recording, gw_error *err)
{
    int previous = gw_gpu_enter(recording->index);
    cudaError_t error = cudaGraphLaunch(recording->executable, stream->cuda);
    gw_gpu_leave(previous);
    return gw_cuda_check(error, "launching a graph", err);
}

void gw_recording_destroy(gw_recording *recording)
{
    if (recording && recording->executable) {
        int previous = gw_gpu_enter(recording->index);
        ignore(cudaGraphExecDestroy(recording->executable));
        gw_gpu_leave(previous);
    }
    gw_free(recording);
}
