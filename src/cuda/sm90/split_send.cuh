/* How the split GEMM's partial sums reach the block that owns their tokens. A thread's four sums of a pair of tokens
 * stay together: columns g and g + 8, each for both tokens. */
#pragma once

#include "cuda/sm90/split_block.cuh"

template <typename Block>
struct split_sender {
    const Block &block;

    struct route {
        int owner;
        uint32_t inbox, outgoing; /* in the owner's memory, and in ours */
    };

    __device__ __forceinline__ route route_of(int token_group) const
    {
        const uint32_t pair = 4 * token_group + threadIdx.x % 4, place = threadIdx.x / 4 * 16;
        const int owner = static_cast<int>(pair * block.a.owner_multiplier >> 16);
        return {owner, block.partials((block.rank - owner) * block.a.owned_pairs + pair) + place,
                block.weights(0) + pair * Block::PAIR_BYTES + place};
    }

    /* The cluster has met before, so every block's barriers exist. */
    __device__ __forceinline__ void send_each(const float (&sums)[Block::TILE_M / 2]) const
    {
#pragma unroll
        for (int i = 0; i < Block::TILE_M / 8; i++) {
            const route to = route_of(i);
            if (block.a.cluster == 1)
                *shared_pointer<float4>(to.inbox) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
            else
                send_four(in_block(to.inbox, to.owner), in_block(block.sums_arrived(), to.owner), sums + 4 * i);
        }
        if (block.a.cluster == 1)
            sync_threads(1, Block::WARPS * WARP);
    }

    __device__ __forceinline__ void copy_to(int owner) const
    {
        const int first_pair = owner * block.a.owned_pairs;
        const int pairs = min(block.a.owned_pairs, Block::TILE_M / 2 - first_pair);
        if (owner != block.rank && pairs > 0 && elect_lane())
            asm volatile(
                "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                    in_block(block.partials(block.rank * block.a.owned_pairs), owner)),
                "r"(block.weights(0) + first_pair * Block::PAIR_BYTES), "r"(pairs * Block::PAIR_BYTES),
                "r"(in_block(block.sums_arrived(), owner))
                : "memory");
    }

    /* Both ends are in the rings, so the cluster meets once every block has finished with its own. */
    __device__ __forceinline__ void send_in_bulk(const float (&sums)[Block::TILE_M / 2], int warp) const
    {
        const bool is_alone = block.a.cluster == 1;
        if (!is_alone)
            cluster_arrive();
        sync_threads(1, Block::WARPS * WARP);
#pragma unroll
        for (int i = 0; i < Block::TILE_M / 8; i++) {
            const route to = route_of(i);
            *shared_pointer<float4>(to.owner == block.rank ? to.inbox : to.outgoing) = {
                sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        }
        publish_to_async_proxy();
        sync_threads(1, Block::WARPS * WARP);
        if (is_alone)
            return;
        cluster_wait();
#pragma unroll 1
        for (int owner = warp; owner < block.a.cluster; owner += Block::WARPS)
            copy_to(owner);
    }
};
