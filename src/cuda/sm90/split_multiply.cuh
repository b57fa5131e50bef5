/* The split GEMM's products: a loop over the ring for each pair of operand types. All leave their sums as wgmma does.
 */
#pragma once

#include "cuda/sm90/split_block.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/widen.cuh"

/* A place in the ring. A lone warp takes several clocks an instruction, so a ring that never WRAPS skips the test. */
template <bool WRAPS>
struct split_cursor {
    uint32_t barrier; /* the stage's full[] */
    int offset;       /* of the stage in the ring, in a descriptor's units */
    int parity;

    template <typename Block>
    __device__ __forceinline__ void advance(const Block &block)
    {
        barrier += 8;
        offset += block.a.stage_units;
        if (WRAPS && barrier == block.full(block.a.stages)) {
            barrier = block.full(0);
            offset = 0;
            parity ^= 1;
        }
    }
};

template <typename Block>
struct split_multiplier {
    static constexpr int TILE_M = Block::TILE_M, X_BYTES = Block::X_BYTES;
    using tile_sums = float[TILE_M / 2];

    const Block &block;
    int warp;
    tile_descriptor<SLAB_BYTES> first_weights, first_tokens;

    __device__ __forceinline__ split_multiplier(const Block &owner, int index)
        : block(owner), warp(index), first_weights(block.weights(0) + warp / 4 * 64 * SLAB_BYTES),
          first_tokens(block.tokens(0))
    {
    }

    /* A stage is handed back only if the loader has a use for it. */
    __device__ __forceinline__ bool is_reloaded(int slab) const
    {
        return slab + block.a.stages < block.slabs;
    }

    __device__ __forceinline__ void release(uint32_t full) const
    {
        barrier_arrive(full + (block.empty(0) - block.full(0)));
    }

    template <typename T, bool WRAPS>
    __device__ __forceinline__ void start_slab(tile_sums &sums, split_cursor<WRAPS> &at, bool accumulate) const
    {
        const auto weights = first_weights.plus(at.offset, 16), tokens = first_tokens.plus(at.offset, 16);
        barrier_wait(at.barrier, at.parity);
        products_begin();
#pragma unroll
        for (int step = 0; step < SLAB_BYTES; step += STEP_BYTES)
            multiply<T>(sums, weights.at(step), tokens.at(step), accumulate || step > 0);
        products_commit();
        at.advance(block);
    }

    /* The tensor cores keep the whole sum. */
    template <typename T, bool WRAPS>
    __device__ __forceinline__ void direct(tile_sums &sums) const
    {
        split_cursor<WRAPS> at = {block.full(0), 0, 0};
        uint32_t previous = 0;
#pragma unroll 1
        for (int slab = 0; slab < block.slabs; slab++) {
            const uint32_t current = at.barrier;
            start_slab<T>(sums, at, true);
            if (WRAPS && slab > 0 && is_reloaded(slab - 1)) {
                products_wait<1>();
                release(previous);
            }
            previous = current;
        }
        products_wait<0>();
        pin(sums);
    }

    static __device__ __forceinline__ void add(tile_sums &sums, tile_sums &part)
    {
        pin(part);
#pragma unroll
        for (int i = 0; i < TILE_M / 2; i++)
            sums[i] += part[i];
    }

    /* COUNT slabs through two sets of sums, so that one is added while the other is computed. */
    template <int COUNT, bool WRAPS>
    __device__ __forceinline__ void promote(tile_sums &sums, tile_sums (&parts)[2], split_cursor<WRAPS> &at,
                                            int first_slab) const
    {
        uint32_t barriers[COUNT];
#pragma unroll
        for (int i = 0; i <= COUNT; i++) {
            if (i < COUNT) {
                barriers[i] = at.barrier;
                start_slab<e4m3>(parts[i % 2], at, false);
            }
            if (i == 0)
                continue;
            if (i < COUNT)
                products_wait<1>();
            else
                products_wait<0>();
            if (WRAPS && is_reloaded(first_slab + i - 1))
                release(barriers[i - 1]);
            add(sums, parts[(i - 1) % 2]);
        }
    }

    /* Tensor cores keep only about 14 bits of an e4m3 sum, so each slab's is added to the total outside them. */
    template <bool WRAPS>
    __device__ __forceinline__ void promoted(tile_sums &sums) const
    {
        /* The largest tile has registers for one set only; its two warpgroups overlap each other instead. */
        constexpr int RUN = TILE_M * Block::GROUPS > 64 ? 1 : 4;
        split_cursor<WRAPS> at = {block.full(0), 0, 0};
        tile_sums parts[2] = {};
        int slab = 0;
#pragma unroll 1
        for (; slab + RUN <= block.slabs; slab += RUN)
            promote<RUN>(sums, parts, at, slab);
        if constexpr (RUN > 1) {
            const int left = block.slabs - slab;
            if (left == 3)
                promote<3>(sums, parts, at, slab);
            else if (left == 2)
                promote<2>(sums, parts, at, slab);
            else if (left == 1)
                promote<1>(sums, parts, at, slab);
        }
    }

    /* 16-bit X on e4m3 W, by mma.sync: wgmma would fix the order of k, and W could then be read only 2 bytes at a time.
     */
    template <typename T>
    __device__ __forceinline__ void widened(tile_sums &sums) const
    {
        constexpr int TOKEN_GROUPS = TILE_M / 8;
        constexpr int PIECES_TOGETHER = TILE_M <= 16 ? 2 : 1;
        const int row = lane_index() / 4;
        ring_position at = {0, 0};
#pragma unroll 1
        for (int slab = 0; slab < block.slabs; slab++, advance(at, block.a.stages)) {
            barrier_wait(block.full(at.stage), at.parity);
#pragma unroll PIECES_TOGETHER
            for (int piece = 0; piece < 2; piece++) {
                uint32_t w[PIECE_PRODUCTS][4];
                read_widened_rows<T>(w, block.weights(at.stage), {16 * warp + row, 16 * warp + row + 8}, piece);
#pragma unroll
                for (int i = 0; i < 2 * TOKEN_GROUPS; i++) {
                    const int half = i / TOKEN_GROUPS, group = i % TOKEN_GROUPS;
                    uint32_t x[4];
                    /* This has long passed. Its branch keeps ptxas from reading more of X ahead than registers hold. */
                    if (TILE_M * Block::GROUPS > 64 && i == TOKEN_GROUPS)
                        barrier_wait(block.full(at.stage), at.parity);
                    read_wide_half(x, block.tokens(at.stage), X_BYTES, 8 * group + row, piece, half);
                    multiply_warp<T>(sums + 4 * group, w[2 * half], x);
                    multiply_warp<T>(sums + 4 * group, w[2 * half + 1], x + 2);
                }
            }
            if (is_reloaded(slab)) {
                pin(sums);
                release(block.full(at.stage));
            }
        }
        pin(sums);
    }

    __device__ __forceinline__ void extract_low_bits(int thread) const
    {
        ring_position at = {0, 0};
        for (int slab = 0; slab < block.slabs; slab++, advance(at, block.a.stages)) {
            float4 *x = shared_pointer<float4>(block.tokens(at.stage)) + thread;
            float4 values[X_BYTES / 16 / (EXTRACTORS * WARP)];
            barrier_wait(block.full(at.stage), at.parity);
#pragma unroll
            for (int i = 0; i < GW_COUNT(values); i++)
                values[i] = x[i * EXTRACTORS * WARP];
#pragma unroll
            for (int i = 0; i < GW_COUNT(values); i++)
                x[X_BYTES / 16 + i * EXTRACTORS * WARP] = {below_tf32(values[i].x), below_tf32(values[i].y),
                                                           below_tf32(values[i].z), below_tf32(values[i].w)};
            publish_to_async_proxy();
            barrier_arrive(block.extracted(at.stage));
        }
    }

    /* x w = x_hi w_hi + x_lo w_hi + x_hi w_lo in TF32, with W split in registers, so that it is stored once. Tensor
     * cores truncate as they accumulate, so each slab's sum is added to the total outside them. */
    __device__ __forceinline__ void tf32x3(tile_sums &sums) const
    {
        constexpr int STEPS = SLAB_BYTES / STEP_BYTES;
        const int lane = lane_index();
        ring_position at = {0, 0};
#pragma unroll 1
        for (int slab = 0; slab < block.slabs; slab++, advance(at, block.a.stages)) {
            uint32_t high[4 * STEPS];
            uint32_t low[4 * STEPS];
            barrier_wait(block.full(at.stage), at.parity);
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                load_fragment(high + 4 * step, block.weights(at.stage) + (16 * warp + lane % 16) * SLAB_BYTES +
                                                   ((2 * step + lane / 16) ^ lane % 8) * 16);
#pragma unroll
            for (int i = 0; i < 4 * STEPS; i++)
                split_tf32(__uint_as_float(high[i]), high[i], low[i]);
            pin(high);
            pin(low);

            tile_sums slab_sums;
            tile_descriptor<SLAB_BYTES> tokens(block.tokens(at.stage));
            barrier_wait(block.extracted(at.stage), at.parity);
            products_begin();
            /* The small terms first, while the sum is small enough to keep their bits. */
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                multiply_registers<float>(slab_sums, low + 4 * step, tokens.at(step * STEP_BYTES), step > 0);
                multiply_registers<float>(slab_sums, high + 4 * step, tokens.at(X_BYTES + step * STEP_BYTES), true);
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                multiply_registers<float>(slab_sums, high + 4 * step, tokens.at(step * STEP_BYTES), true);
            products_commit();
            products_wait<0>();
            pin(slab_sums);
            release(block.full(at.stage));
#pragma unroll
            for (int i = 0; i < TILE_M / 2; i++)
                sums[i] += slab_sums[i];
        }
    }

    __device__ __forceinline__ void narrow(tile_sums &sums) const
    {
        const split_product product = block.a.product;
        const bool wraps = is_reloaded(0);
        if (product == split_product::E4M3 && !wraps)
            promoted<false>(sums);
        else if (product == split_product::E4M3)
            promoted<true>(sums);
        else if (product == split_product::F16 && !wraps)
            direct<f16, false>(sums);
        else if (product == split_product::F16)
            direct<f16, true>(sums);
        else if (product == split_product::BF16 && !wraps)
            direct<bf16, false>(sums);
        else if (product == split_product::BF16)
            direct<bf16, true>(sums);
        else if (product == split_product::E4M3_FAST)
            direct<e4m3, true>(sums);
        else if (product == split_product::WIDENED_F16)
            widened<f16>(sums);
        else
            widened<bf16>(sums);
    }
};
