/* The dense GEMM's epilogue for any width, alignment and type of result, and any mix of options. The rows of W are in
 * their own order, so a thread's sums are pairs of neighbouring columns. gemm_dense.cu has the overview. */
#pragma once

#include "cuda/sm90/dense_block.cuh"

/* One thread's places in y or the residual, for a run of COUNT sums. Sum v is in the upper or lower of two rows by
 * v / 2 % 2, and 8 (v / 4) + v % 2 columns from the run's first. */
template <int COUNT>
struct pair_places {
    char *rows[2];
    int columns_left[2]; /* 0 for a row past the end */
    bool in_pairs;       /* whole ones, which one access reaches */

    __device__ __forceinline__ pair_places(const gw_gemm_problem &gemm, const gw_matrix &matrix, int row, int column)
        : in_pairs((matrix.stride | gemm.n) % 2 == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 8 == 0)
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            rows[r] = static_cast<char *>(gw_matrix_at(matrix, row + 8 * r, column));
            columns_left[r] = row + 8 * r < static_cast<int>(gemm.m) ? static_cast<int>(gemm.n) - column : 0;
        }
    }

    static __device__ __forceinline__ constexpr int offset_of(int v)
    {
        return v / 4 * 8 + v % 2;
    }

    __device__ __forceinline__ bool has(int v) const
    {
        return offset_of(v) < columns_left[v / 2 % 2];
    }

    template <typename T>
    __device__ __forceinline__ T *at(int v) const
    {
        return reinterpret_cast<T *>(rows[v / 2 % 2]) + offset_of(v);
    }

    template <typename T>
    __device__ __forceinline__ void move_on()
    {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            rows[r] += 2 * COUNT * sizeof(T);
            columns_left[r] -= 2 * COUNT;
        }
    }

    template <typename T>
    __device__ __forceinline__ void read(float (&values)[COUNT]) const
    {
        using Pair = decltype(pack<T>(0, 0));
        if (in_pairs) {
#pragma unroll
            for (int v = 0; v < COUNT; v += 2) {
                const float2 pair = unpack<T>(load_if(has(v), reinterpret_cast<const Pair *>(at<T>(v))));
                values[v] = pair.x;
                values[v + 1] = pair.y;
            }
        } else {
#pragma unroll
            for (int v = 0; v < COUNT; v++)
                values[v] = has(v) ? static_cast<float>(*at<T>(v)) : 0;
        }
    }

    /* Moves on to the next run. */
    template <typename T>
    __device__ __forceinline__ void write(const float (&values)[COUNT])
    {
        if (in_pairs) {
#pragma unroll
            for (int v = 0; v < COUNT; v += 2)
                store_pair_if(has(v), at<T>(v), pack<T>(values[v], values[v + 1]));
        } else {
#pragma unroll
            for (int v = 0; v < COUNT; v++)
                if (has(v))
                    *at<T>(v) = static_cast<T>(values[v]);
        }
        move_on<T>();
    }

    static __device__ __forceinline__ void store_pair_if(bool wanted, void *to, uint32_t pair)
    {
        store_if(wanted, static_cast<uint32_t *>(to), pair);
    }

    static __device__ __forceinline__ void store_pair_if(bool wanted, void *to, float2 pair)
    {
        asm volatile(GW_IF_WANTED(3, "st.global.v2.f32 [%0], {%1, %2}")::"l"(to), "f"(pair.x), "f"(pair.y),
                     "r"(static_cast<int>(wanted)));
    }
};

/* The constant of sum v's column. `constants` begins at the run's first. */
__device__ __forceinline__ float constant_of_sum(const float *constants, int v)
{
    const float2 pair = reinterpret_cast<const float2 *>(constants)[v / 4 * 4];
    return v % 2 ? pair.y : pair.x;
}

template <int COUNT>
__device__ __forceinline__ void add_general_residual(const gw_gemm_problem &gemm, float (&y)[COUNT], int row,
                                                     int column, const row_statistics *statistics, const float *gains)
{
    const pair_places<COUNT> places(gemm, gemm.residual, row, column);
    float added[COUNT];
    if (gemm.y.dtype == GW_F32)
        places.template read<float>(added);
    else if (gemm.y.dtype == GW_F16)
        places.template read<f16>(added);
    else
        places.template read<bf16>(added);
#pragma unroll
    for (int v = 0; v < COUNT; v++) {
        const row_statistics &of_row = statistics[v / 2 % 2 * 8];
        y[v] += (added[v] * of_row.residual_scale + of_row.residual_offset) * constant_of_sum(gains, v);
    }
}

/* A loop over runs keeps the code small. Registers take no index, so the sums move down after each. */
template <typename Block>
__device__ __forceinline__ void finish_generally(const dense_arguments &a, float (&sums)[Block::TILE_N / 2],
                                                 tile_origin origin, int tile_row, uint32_t constants_address)
{
    constexpr int COUNT = Block::TILE_M == 128 && Block::TILE_N == 64 ? 4 : 16;
    const gw_gemm_problem &gemm = a.gemm;
    const auto *constants = shared_pointer<const typename Block::tile_constants>(constants_address);
    const int row = origin.row + tile_row;
    const int first = 2 * (lane_index() % 4);
    const int end = min(Block::TILE_N, static_cast<int>(gemm.n) - origin.column);
    const row_statistics *statistics = constants->rows + tile_row;
    pair_places<COUNT> results(gemm, gemm.y, row, origin.column + first);
    float moments[4] = {};
#pragma unroll 1
    for (int run = 0; run < end; run += 2 * COUNT) {
        const int column = run + first;
        float y[COUNT];
#pragma unroll
        for (int v = 0; v < COUNT; v++)
            y[v] = sums[v] * (a.scales_columns ? constant_of_sum(constants->scale + column, v) : 1) *
                       statistics[v / 2 % 2 * 8].x_scale +
                   constant_of_sum(constants->bias + column, v);
#pragma unroll
        for (int i = COUNT; i < Block::TILE_N / 2; i++)
            sums[i - COUNT] = sums[i];
        activate(a.curve, y);
        if (gemm.residual.data)
            add_general_residual(gemm, y, row, origin.column + column, statistics, constants->gain + column);
        if (gemm.y_moments) {
#pragma unroll
            for (int v = 0; v < COUNT; v++) {
                const float counted = results.has(v) ? y[v] : 0;
                moments[v / 2 % 2 * 2] += counted;
                moments[v / 2 % 2 * 2 + 1] += counted * counted;
            }
        }
        if (gemm.y.dtype == GW_F32)
            results.template write<float>(y);
        else if (gemm.y.dtype == GW_F16)
            results.template write<f16>(y);
        else
            results.template write<bf16>(y);
    }
    if (gemm.y_moments)
        store_moments(gemm, moments, row, origin.column / Block::TILE_N);
}
