/* Hopper's barriers, clusters and register handover. Barriers and buffers are named by their shared addresses. */
#pragma once

#include "cuda/access.cuh"

constexpr int GROUP = 4 * WARP; /* a warpgroup */

/* By one thread: the instruction is not a vector one, so lanes would take turns at a hundred clocks each. */
template <int COUNT = 1>
__device__ __forceinline__ void barrier_init(uint32_t first, int arrivals)
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(first + 8 * i), "r"(arrivals) : "memory");
}

/* Between barrier_init() and the synchronisation that tells the other threads. */
__device__ __forceinline__ void publish_barriers()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives, and keeps the phase open until copies have delivered this many bytes. */
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ bool barrier_passed(uint32_t barrier, int parity)
{
    uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed != 0;
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once. */
__device__ __forceinline__ void barrier_wait(uint32_t barrier, int parity)
{
#if GW_BOUNDED_WAITS
    /* A trap here would make ptxas ignore the registers that setmaxnreg adds. */
#pragma unroll 1
    for (int tries = 0; !barrier_passed(barrier, parity) && tries < 1 << 14; tries++) {
    }
#else
    while (!barrier_passed(barrier, parity)) {
    }
#endif
}

/* A place in a ring of stages, with the parity of the lap. */
struct ring_position {
    int stage, parity;
};

__device__ __forceinline__ void advance(ring_position &position, int stages)
{
    if (++position.stage == stages) {
        position.stage = 0;
        position.parity ^= 1;
    }
}

/* A barrier for some of the block's warps. Number 0 is __syncthreads(). */
__device__ __forceinline__ void sync_threads(int number, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/* After ordinary stores to shared memory that wgmma or TMA will read. */
__device__ __forceinline__ void publish_to_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* True in one lane of a converged warp, in a way that lets the compiler issue TMA without a loop over lanes. */
__device__ __forceinline__ bool elect_lane()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected != 0;
}

/* The two halves of a barrier for all threads of the cluster. It orders nothing but publish_barriers(). */
__device__ __forceinline__ void cluster_arrive()
{
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait()
{
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/* The same place in the shared memory of another block of the cluster. */
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank)
{
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

/* `barrier` comes from in_block(). */
__device__ __forceinline__ void barrier_arrive_if(bool wanted, uint32_t barrier)
{
    asm volatile(GW_IF_WANTED(1, "mbarrier.arrive.shared::cluster.b64 _, [%0]")::"r"(barrier),
                 "r"(static_cast<int>(wanted))
                 : "memory");
}

/* Stores 8 bytes in another block, and counts them on its barrier. */
__device__ __forceinline__ void send_to_block(uint32_t address, uint32_t barrier, int rank, float first, float second)
{
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                     in_block(address, rank)),
                 "f"(first), "f"(second), "r"(in_block(barrier, rank))
                 : "memory");
}

/* `address` and `barrier` come from in_block(). */
__device__ __forceinline__ void send_four(uint32_t address, uint32_t barrier, const float *values)
{
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            address),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
        : "memory");
}

template <int REGISTERS>
__device__ __forceinline__ void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ __forceinline__ void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
