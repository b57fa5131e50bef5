/* Copies by TMA. One thread issues each, and its bytes are counted on a barrier. Coordinates go innermost first. */
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/tensor_map.h"

/* L2 policies, as createpolicy encodes them for the whole of an access. */
constexpr uint64_t EVICT_NORMAL = 0x1000000000000000ULL;
constexpr uint64_t EVICT_FIRST = 0x12F0000000000000ULL;

/* A tensor, and how L2 should treat what is read of it. */
struct tma_source {
    const CUtensorMap &map;
    uint64_t policy = EVICT_NORMAL;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define GW_TMA_LOAD(rank, multicast, coordinates, mask, ...)                                                           \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast       \
                 ".L2::cache_hint [%0], [%1, {" coordinates "}], [%2], " mask "%3;" ::"r"(to),                         \
                 "l"(&source.map), "r"(barrier), "l"(source.policy), __VA_ARGS__                                       \
                 : "memory")

template <int RANK>
__device__ __forceinline__ void load_box(uint32_t to, uint32_t barrier, tma_source source, const int (&at)[RANK])
{
    if constexpr (RANK == 2)
        GW_TMA_LOAD(2, "", "%4, %5", "", "r"(at[0]), "r"(at[1]));
    else if constexpr (RANK == 3)
        GW_TMA_LOAD(3, "", "%4, %5, %6", "", "r"(at[0]), "r"(at[1]), "r"(at[2]));
    else if constexpr (RANK == 4)
        GW_TMA_LOAD(4, "", "%4, %5, %6, %7", "", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
    else
        GW_TMA_LOAD(5, "", "%4, %5, %6, %7, %8", "", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/* Into L2 only. */
__device__ __forceinline__ void prefetch_box(tma_source source, int column, int row)
{
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(&source.map),
                 "r"(column), "r"(row), "l"(source.policy)
                 : "memory");
}

/* To the same place, and the same barrier, in each of the cluster's blocks. */
__device__ __forceinline__ void load_box_for_cluster(uint32_t to, uint32_t barrier, tma_source source,
                                                     const int (&at)[2], int blocks)
{
    GW_TMA_LOAD(2, ".multicast::cluster", "%4, %5", "%6, ", "r"(at[0]), "r"(at[1]),
                "h"(static_cast<uint16_t>((1 << blocks) - 1)));
}
