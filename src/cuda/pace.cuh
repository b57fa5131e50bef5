/* Spacing out the loads that a kernel issues before its wait.
 *
 * A burst of misses fills the queues to the L2, and the previous kernel's few loads and stores, on which everything
 * depends, wait behind it. Loads that ask for little more than memory delivers keep the queues short. */
#pragma once

#include "cuda/launch.cuh"

/* Between one block's loads, where the whole grid asks for `bytes` with each. */
inline int clocks_between_loads(int64_t bytes)
{
    /* An H100's memory delivers about 1600. */
    constexpr int64_t BYTES_A_CLOCK = 2000, MOST_CLOCKS = 2000;
    return static_cast<int>(gw_min(bytes / BYTES_A_CLOCK, MOST_CLOCKS));
}

struct pace {
    uint32_t due = now();

    static __device__ __forceinline__ uint32_t now()
    {
        uint32_t clocks;
        asm volatile("mov.u32 %0, %%clock;" : "=r"(clocks));
        return clocks;
    }

    /* Returns when this load is due, or there is no one left to spare. The next is due `clocks` later. */
    template <typename Condition>
    __device__ __forceinline__ void wait(int clocks, Condition previous_kernel_has_ended)
    {
        while (static_cast<int>(now() - due) < 0 && !previous_kernel_has_ended())
            __nanosleep(20);
        due += clocks;
    }
};
