/* The first warpgroup of a dense GEMM block, which supplies the others. gemm_dense.cu has the overview. */
#pragma once

#include "cuda/sm90/dense_block.cuh"

template <typename Block>
__device__ __forceinline__ void load_weights(const Block &block)
{
    const dense_arguments &a = block.a;
    ring_position at = {0, 1};
    if (!a.gemm.constant_weights)
        wait_for_previous_kernel();
    block.for_each_tile([&](tile_origin origin, int) {
#pragma unroll 1
        for (int slab = 0; slab < block.slabs + block.residual_stages(); slab++, advance(at, a.stages)) {
            barrier_wait(block.empty(at.stage), at.parity);
            /* Both loaders arrive at every stage, the residual's too, so that the ring cannot lap either. */
            if (slab >= block.slabs) {
                barrier_arrive(block.full(at.stage));
                continue;
            }
            barrier_expect(block.full(at.stage), Block::STAGE_BYTES - Block::X_BYTES);
            int box[5];
            block.find_weights(box, origin, slab);
            load_box(block.stage_address(at.stage) + Block::X_BYTES, block.full(at.stage), {a.w_map, a.w_policy}, box);
        }
    });

    /* The other blocks arrive on our barriers until they have read everything, so those must outlive them. */
    if (a.sharing > 1)
        for (int stage = 0; stage < a.stages; stage++, advance(at, a.stages))
            barrier_wait(block.empty(at.stage), at.parity);
}

template <typename Block>
__device__ __forceinline__ void load_residual(const Block &block, tile_origin origin, ring_position &at)
{
#pragma unroll
    for (int first = 0; first < Block::CHUNKS; first += Block::CHUNKS_A_STAGE, advance(at, block.a.stages)) {
        const int chunks = min(Block::CHUNKS_A_STAGE, Block::CHUNKS - first);
        barrier_wait(block.empty(at.stage), at.parity);
        barrier_expect(block.full(at.stage), chunks * Block::RESIDUAL_CHUNK_BYTES);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++)
            load_box(block.stage_address(at.stage) + chunk * Block::RESIDUAL_CHUNK_BYTES, block.full(at.stage),
                     {block.a.residual_map}, {origin.column + (first + chunk) * Block::CHUNK, origin.row});
    }
}

/* The first row of tiles asks for all. */
template <typename Block>
__device__ __forceinline__ void prefetch_weights(const Block &block)
{
    const tile_origin origin = block.locate(static_cast<int>(blockIdx.y));
    const int end = origin.row == 0 ? min(block.a.stages + block.a.prefetched_slabs, block.slabs) : 0;
#pragma unroll 1
    for (int slab = block.a.stages; slab < end; slab++) {
        int at[5];
        block.find_weights(at, origin, slab);
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&block.a.w_map),
                     "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                     : "memory");
    }
}

/* It is this loader that admits the next kernel, since it has waited for the previous one. Admitted any earlier, blocks
 * pile up on the few multiprocessors that have room. */
template <typename Block>
__device__ __forceinline__ void load_activations(const Block &block)
{
    const dense_arguments &a = block.a;
    const int slice_row = a.sharing > 1 ? Block::rank() * (Block::TILE_M / a.sharing) : 0;
    ring_position at = {0, 1};
    int until_admission = a.admitting_slab;
    if (a.prefetched_slabs > 0)
        prefetch_weights(block);
    block.for_each_tile([&](tile_origin origin, int) {
        int row = origin.row + slice_row;
        pin(row);
        wait_for_previous_kernel();
#pragma unroll 1
        for (int slab = 0; slab < block.slabs; slab++, advance(at, a.stages)) {
            uint32_t to = block.stage_address(at.stage) + slice_row * GW_SM90_SLAB_BYTES;
            int column = (block.first_slab + slab) * Block::SLAB;
            barrier_wait(block.empty(at.stage), at.parity);
            if (a.sharing > 1)
                load_box_for_cluster(to, block.full(at.stage), {a.x_map}, {column, row}, a.sharing);
            else
                load_box(to, block.full(at.stage), {a.x_map}, {column, row});
            barrier_expect(block.full(at.stage), Block::X_BYTES);
            if (until_admission == 0)
                admit_next_kernel();
            until_admission = max(until_admission - 1, -1);
        }
        if (block.residual_stages() > 0)
            load_residual(block, origin, at);
    });
    if (until_admission >= 0)
        admit_next_kernel();
}

/* The epilogue's constants, fetched while the products run. */
template <typename Block>
__device__ __forceinline__ void prepare_tiles(const Block &block, int thread)
{
    constexpr int THREADS = Block::PREPARING_WARPS * WARP;
    const dense_arguments &a = block.a;
    if (!a.gemm.constant_weights)
        wait_for_previous_kernel();
    block.for_each_tile([&](tile_origin origin, int visit) {
        auto *constants = shared_pointer<typename Block::tile_constants>(block.constants(visit));
        barrier_wait(block.barrier(Block::FINISHED + visit % 2), (visit / 2 + 1) % 2);
#pragma unroll 1
        for (int column = thread; a.scales_columns && column < Block::TILE_N; column += THREADS)
            constants->scale[column] = scale_at(a.gemm.w_scale, origin.column + column, a.gemm.n);
        /* With registers to spare, the columns' constants are still in flight during the wait. */
        constexpr int ROUNDS = (Block::TILE_N + THREADS - 1) / THREADS;
        float2 columns[ROUNDS];
        auto store_columns = [&] {
#pragma unroll
            for (int i = 0; i < ROUNDS; i++) {
                if (i * THREADS + thread < Block::TILE_N) {
                    constants->bias[i * THREADS + thread] = columns[i].x;
                    constants->gain[i * THREADS + thread] = columns[i].y;
                }
            }
        };
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
            columns[i] = constants_of_column(a.gemm, origin.column + i * THREADS + thread);
        if constexpr (Block::HANDS_OVER_REGISTERS)
            store_columns();
        wait_for_previous_kernel();
#pragma unroll 1
        for (int row = thread; row < Block::TILE_M; row += THREADS) {
            constexpr int LOADS = Block::HANDS_OVER_REGISTERS ? Block::SUPPLIER_REGISTERS / 10 : 12;
            row_statistics statistics = statistics_of_row<LOADS>(a.norms, origin.row + row);
            statistics.x_scale *=
                scale_at(a.gemm.x_scale, origin.row + row, a.gemm.m) * scale_at(a.w_scale, 0, 1) * a.alpha;
            constants->rows[row] = statistics;
        }
        if constexpr (!Block::HANDS_OVER_REGISTERS)
            store_columns();
        barrier_arrive(block.barrier(Block::PREPARED + visit % 2));
    });
}
