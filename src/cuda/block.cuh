/* Reductions across a block of whole warps. Every thread gets the result, and each reduction needs its own `partial`,
 * in shared memory, with an element for each warp. */
#pragma once

#include "cuda/numbers.cuh"

__device__ __forceinline__ float block_sum(float value, float *partial)
{
    value = lanes_sum<WARP>(value);
    if (lane_index() == 0)
        partial[threadIdx.x / WARP] = value;
    __syncthreads();
    return lanes_sum<WARP>(lane_index() < blockDim.x / WARP ? partial[lane_index()] : 0);
}

__device__ __forceinline__ float block_max(float value, float *partial)
{
    value = lanes_max<WARP>(value);
    if (lane_index() == 0)
        partial[threadIdx.x / WARP] = value;
    __syncthreads();
    return lanes_max<WARP>(lane_index() < blockDim.x / WARP ? partial[lane_index()] : -INFINITY);
}
