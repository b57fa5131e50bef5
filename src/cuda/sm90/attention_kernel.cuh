/* Fused 16-bit attention with every option, for heads of up to 256 channels.
 *
 * Work    A tile is one head of 64 queries for each of a block's one to three warpgroups. Blocks persist, and take
 *         tiles in turn or, where these differ in length, from a queue. A tile walks the keys that it can see in
 *         steps, from the last, which is the one most likely to be short or masked.
 *         One further warp finds the tiles and loads their queries, and another loads the keys and values.
 *
 * Shared  bytes                                  holds                                  written by  read by
 *         1K                                     barriers; notes of the latest tiles    first warp  all
 *         1 or 2 x queries x slabs x 128         Q, in swizzled slabs of 64 channels    TMA         wgmma
 *         stages x keys x slabs x 128            K and V by turns, likewise             TMA         wgmma
 *         queries x (keys x element + 16), each  a step's bias, and its mask            each warp   that warp
 *
 * Step    wait K and the last V -> await turn -> S = Q K^T, O += P V -> pass turn -> adjust and mask S -> P = softmax
 *         P stays in registers. While one group takes exponentials, another has the tensor cores.
 *
 * Edges   TMA fills with zeros past the end of a sequence or a head (see map_heads), so no NaN there reaches a product.
 * Order   A row is summed by one quad of lanes, in one order, whichever block gets its tile. */
#pragma once

#include "cuda/sm90/attention_multiply.cuh"
#include "cuda/sm90/attention_supply.cuh"

/* Copies narrower than a slab never write the channels that a product takes after theirs. By the block's groups. */
template <typename Shape>
__device__ __forceinline__ void clear_spare_channels(const attention_arguments &a, uint32_t shared)
{
    for (int byte = a.slab_bytes; byte < 2 * Shape::HEAD; byte += 16)
        for (int row = static_cast<int>(threadIdx.x) + GW_SM90_ATTENTION_HEADER_BYTES / SLAB_ROW_BYTES;
             row * SLAB_ROW_BYTES < a.layout.bias; row += Shape::GROUPS * GROUP)
            *shared_pointer<uint4>(shared + row * SLAB_ROW_BYTES + (byte ^ row % 8 * 16)) = {};
    publish_to_async_proxy();
}

template <typename Shape>
__global__ void __launch_bounds__(attention_threads(Shape::GROUPS, Shape::RESIDENT), Shape::RESIDENT)
    attention(const __grid_constant__ attention_arguments a)
{
    constexpr int GROUPS = Shape::GROUPS, STAGES = GW_SM90_ATTENTION_MAX_STAGES;
    const attention_cursor<Shape> start = {a, shared_base()};
    const int warp = warp_index();
    if (warp == 0 && elect_lane()) {
        barrier_init<2 + STAGES>(start.queries_full(), 1);
        barrier_init<2>(start.noted(), WARP);
        barrier_init<2>(start.queries_empty(), GROUPS * GROUP + (Shape::SUPPLIERS - 1) * WARP);
        barrier_init<STAGES>(start.empty(0), GROUPS * 4);
        publish_barriers();
    } else if (warp == 1 && elect_lane()) {
        prefetch_map(a.q_map);
        prefetch_map(a.k_map);
        prefetch_map(a.v_map);
    }
    __syncwarp();

    if (warp >= 4 * GROUPS) {
        if constexpr (GROUPS > 1)
            give_up_registers<GROUPS == 2 ? 40 : 32>();
        if (warp == 4 * GROUPS)
            attention_supplier<Shape>{start}.plan();
        else if (Shape::SUPPLIERS > 1 && warp == 4 * GROUPS + 1)
            attention_supplier<Shape>{start}.follow();
    } else {
        if constexpr (GROUPS > 1)
            take_registers<GROUPS == 2 ? 232 : 160>();
        if (Shape::HEAD <= SLAB && a.slab_bytes < 2 * Shape::HEAD)
            clear_spare_channels<Shape>(a, start.shared);
        lazy_softmax<typename Shape::T, Shape::ADJUSTS> softmax;
        uint32_t weights[Shape::KEYS / 4];
        float out[Shape::VALUE / 2];
        attention_group<Shape>{start, warp / 4, warp % 4, softmax, weights, out}.run();
    }
}

#define GW_KERNEL_OF(...)                                                                                              \
    dtype == GW_F16 ? attention<attention_shape<f16, __VA_ARGS__>> : attention<attention_shape<bf16, __VA_ARGS__>>

/* The body of an attention_finder, as the argument of its list. */
#define GW_FIND_ATTENTION(HEAD, VALUE, GROUPS, KEYS, RESIDENT, KIND)                                                   \
    if (variant.head_size == (HEAD) && variant.value_size == (VALUE) && variant.groups == (GROUPS) &&                  \
        variant.keys == (KEYS) && variant.resident == (RESIDENT) && variant.kind == (KIND))                            \
        return GW_KERNEL_OF(HEAD, VALUE, GROUPS, KEYS, RESIDENT, KIND);
