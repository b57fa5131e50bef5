/* Launching a kernel so that it overlaps its neighbours, and the kernel's side of that bargain. */
#pragma once

#include "cuda/kernels.h"

#include <cuda_runtime.h>
#include <type_traits>

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;

struct launch_shape {
    dim3 grid;
    int threads;
    int shared_bytes;
    int cluster; /* blocks along x; 0: no clusters */
};

template <typename Arguments>
gw_status launch(const gw_stream *stream, void (*kernel)(Arguments), launch_shape shape, const Arguments &arguments,
                 gw_error *err)
{
    constexpr int DEFAULT_SHARED_LIMIT = 48 * 1024;
    if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0)
        return GW_OK;
    /* Always the device's limit: another thread may be about to launch the same kernel with more than this call. */
    if (shape.shared_bytes > DEFAULT_SHARED_LIMIT)
        GW_TRY(gw_cuda_check(
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, stream->device->max_shared_bytes),
            "raising a kernel's shared memory limit", err));

    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.grid;
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream->cuda);
    config.attrs = attributes;
    if (stream->overlap) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
        /* Kernels share a multiprocessor only if they agree on its division between cache and shared memory. */
        attributes[config.numAttrs].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        attributes[config.numAttrs++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
    if (shape.cluster > 0) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    return gw_cuda_check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a kernel", err);
}

/* Until this returns, a thread may read only constants and may write nothing global. Every block must call it. */
__device__ __forceinline__ void wait_for_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the next kernel start, up to its own wait. Publishes nothing. */
__device__ __forceinline__ void admit_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Only after the wait. */
__device__ __forceinline__ int64_t live_count(const int32_t *live, int64_t capacity)
{
    return live ? gw_min(*live, capacity) : capacity;
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* The start of dynamic shared memory. Without the shuffle the compiler derives it again inside loops, from a special
 * register that is slow to read. */
__device__ __forceinline__ uint32_t shared_base()
{
    extern __shared__ __align__(1024) char dynamic_shared[];
    return __shfl_sync(ALL_LANES, shared_address(dynamic_shared), 0);
}

template <typename T>
__device__ __forceinline__ T *shared_pointer(uint32_t address)
{
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

/* Division by a launch's constant, in a few instructions instead of forty. Exact for operands below 2^20. */
struct divisor {
    uint64_t multiplier;

    static divisor of(int64_t value)
    {
        return {static_cast<uint64_t>(gw_ceil_div(1LL << 40, value))};
    }

    __device__ __forceinline__ int into(int dividend) const
    {
        return static_cast<int>(static_cast<uint32_t>(dividend) * multiplier >> 40);
    }
};

/* The shuffle tells the compiler that a warp's lanes agree, which keeps what follows in uniform registers. */
__device__ __forceinline__ int warp_index()
{
    return __shfl_sync(ALL_LANES, static_cast<int>(threadIdx.x) / WARP, 0);
}

__device__ __forceinline__ int lane_index()
{
    return static_cast<int>(threadIdx.x) % WARP;
}
