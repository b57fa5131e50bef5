/* The dense GEMM's kernel, and its instances for one type of operand. gemm_dense.cu has the overview. */
#pragma once

#include "cuda/sm90/dense_multiply.cuh"
#include "cuda/sm90/dense_supply.cuh"

template <typename Block>
__global__ void __launch_bounds__(Block::THREADS, GW_SM90_DENSE_IS_LIGHT(Block::TILE_M, Block::TILE_N) ? 2 : 1)
    gemm_dense(const __grid_constant__ dense_arguments a)
{
    const Block block(a);
    const int warp = warp_index();
    if (elect_lane())
        block.set_up(warp);
    __syncthreads();
    if (gridDim.x > 1) {
        cluster_arrive();
        cluster_wait();
    }

    if (warp < 4) {
        if constexpr (Block::HANDS_OVER_REGISTERS)
            give_up_registers<Block::SUPPLIER_REGISTERS>();
        if (warp >= 2)
            prepare_tiles(block, static_cast<int>(threadIdx.x) - 2 * WARP);
        else if (warp == 0 && elect_lane())
            load_weights(block);
        else if (warp == 1 && elect_lane())
            load_activations(block);
    } else {
        if constexpr (Block::HANDS_OVER_REGISTERS)
            take_registers<(504 - Block::SUPPLIER_REGISTERS) / 2>();
        multiply_tiles(block, warp - 4);
    }
}

template <typename T, int TILE_M, int TILE_N, dense_mode MODE>
dense_kernel dense_kernel_of_tile(dense_variant variant)
{
    if constexpr (MODE == TOGETHER && GW_SM90_DENSE_CAN_TAKE_TURNS(TILE_M, TILE_N))
        if (variant == dense_variant::TAKING_TURNS)
            return gemm_dense<dense_block<T, TILE_M, TILE_N, IN_TURNS>>;
    if constexpr (MODE == TOGETHER || GW_SM90_DENSE_CAN_PROMOTE(TILE_M, TILE_N))
        return variant == dense_variant::GENERAL ? gemm_dense<dense_block<T, TILE_M, TILE_N, MODE, true>>
                                                 : gemm_dense<dense_block<T, TILE_M, TILE_N, MODE>>;
    else
        return nullptr;
}

template <typename T, dense_mode MODE = TOGETHER>
dense_kernel find_dense_kernel(const gw_tactic &tactic, dense_variant variant)
{
#define GW_TILE(m, n)                                                                                                  \
    if (tactic.tile_m == (m) && tactic.tile_n == (n))                                                                  \
        return dense_kernel_of_tile<T, m, n, MODE>(variant);
    GW_SM90_DENSE_TILES(GW_TILE)
#undef GW_TILE
    return nullptr;
}
