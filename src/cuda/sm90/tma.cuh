/* Copies by TMA. One thread issues each, and its bytes are counted on a barrier. Coordinates go innermost first. */
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/tensor_map.h"

#define GW_TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ __forceinline__ void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void load_box(uint32_t to, uint32_t barrier, const CUtensorMap &map, int c0, int c1)
{
    asm volatile(GW_TMA_LOAD(2) " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(c0), "r"(c1)
                 : "memory");
}

__device__ __forceinline__ void load_box(uint32_t to, uint32_t barrier, const CUtensorMap &map, int c0, int c1, int c2,
                                         int c3)
{
    asm volatile(GW_TMA_LOAD(4) " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(c0),
                 "r"(c1), "r"(c2), "r"(c3)
                 : "memory");
}

__device__ __forceinline__ void load_box(uint32_t to, uint32_t barrier, const CUtensorMap &map, int c0, int c1, int c2,
                                         int c3, int c4)
{
    asm volatile(GW_TMA_LOAD(5) " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(c0),
                 "r"(c1), "r"(c2), "r"(c3), "r"(c4)
                 : "memory");
}

/* To the same place, and the same barrier, in each of the cluster's blocks. */
__device__ __forceinline__ void load_box_for_cluster(uint32_t to, uint32_t barrier, const CUtensorMap &map, int c0,
                                                     int c1, int blocks)
{
    asm volatile(GW_TMA_LOAD(2) ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to), "l"(&map),
                 "r"(barrier), "r"(c0), "r"(c1), "h"(static_cast<uint16_t>((1 << blocks) - 1))
                 : "memory");
}

/* Address and size are multiples of 16. */
__device__ __forceinline__ void prefetch_to_l2(const void *data, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes) : "memory");
}
