/* The split GEMM's end: the block that owns some tokens adds their partial sums, and finishes them.
 *
 * A warp finishes BATCH pairs of tokens at a time, to hide their latencies behind each other. A lane takes two columns
 * of every 64: a cell for each token and group. Every branch here costs some 50 clocks of every call, so the usual
 * result, aligned pairs of 16 bits, has paths with few. */
#pragma once

#include "cuda/sm90/split_block.cuh"

template <typename Block>
struct split_finisher {
    static constexpr int TILE_M = Block::TILE_M, GROUPS = Block::GROUPS, WARPS = Block::WARPS;
    static constexpr int BATCH = TILE_M / 2 <= WARPS || (GROUPS > 1 && !Block::FP32) ? 1 : 2;
    static constexpr int CELLS = 2 * BATCH * GROUPS;
    static constexpr bool LOOPS = TILE_M / 2 > BATCH *WARPS;

    const Block &block;
    const split_arguments &a;
    int tokens;       /* that the block owns, and that are inside the matrix, from the batch's first */
    int pair;         /* the batch's first, among the owned ones */
    int columns_left; /* from the lane's first to the end of the matrix */
    char *y;          /* at the batch's first token and the lane's first column */
    const char *residual;
    float2 residuals[CELLS]; /* as they are stored, so that nothing waits for them before they are needed */

    __device__ __forceinline__ split_finisher(const Block &owner, int warp) : block(owner), a(owner.a), pair(warp)
    {
        const int column = block.first_column + 2 * lane_index();
        const int64_t row = block.first_owned_row + 2 * warp;
        tokens = min(2 * block.pairs, static_cast<int>(a.gemm.m) - block.first_owned_row) - 2 * warp;
        columns_left = static_cast<int>(a.gemm.n) - column;
        y = static_cast<char *>(a.gemm.y.data) + row * a.y_row_bytes + column * a.y_bytes;
        residual = static_cast<char *>(a.gemm.residual.data) + row * a.residual_row_bytes + column * a.y_bytes;
        pin(tokens);
        pin(columns_left);
        pin(y);
    }

    /* From the batch's first. */
    static __device__ __forceinline__ int token_of(int cell)
    {
        return cell / (2 * GROUPS) * 2 * WARPS + cell / GROUPS % 2;
    }

    __device__ __forceinline__ bool is_inside(int cell, int column = 0, int ahead = 0) const
    {
        return token_of(cell) + ahead < tokens && cell % GROUPS * 64 + column < columns_left;
    }

    template <typename Element, typename Stored, typename Byte>
    static __device__ __forceinline__ Stored *address_of(Byte *first, uint32_t row_bytes, int cell, int ahead = 0)
    {
        return reinterpret_cast<Stored *>(first + static_cast<uint64_t>(token_of(cell) + ahead) * row_bytes +
                                          cell % GROUPS * 64 * sizeof(Element));
    }

    /* Those of the batch that starts `ahead` tokens after this one. */
    __device__ __forceinline__ void load_residuals(float2 (&into)[CELLS], int ahead) const
    {
#pragma unroll
        for (float2 &stored : into)
            stored = {};
        if (!a.gemm.residual.data)
            return;
#pragma unroll
        for (int i = 0; i < CELLS; i++) {
            const bool is_wanted = is_inside(i, 0, ahead);
            if (Block::FP32 || a.y_bytes == 4)
                into[i] = load_if(is_wanted, address_of<float, const float2>(residual, a.residual_row_bytes, i, ahead));
            else
                into[i].x = __uint_as_float(
                    load_if(is_wanted, address_of<f16, const uint32_t>(residual, a.residual_row_bytes, i, ahead)));
        }
    }

    /* values[2 i] and values[2 i + 1] are cell i's. */
    __device__ __forceinline__ void add_partials(float (&values)[2 * CELLS]) const
    {
        constexpr int TOGETHER = CELLS == 2 ? 4 : 2;
        const uint32_t lane = threadIdx.x % WARP;
        const uint32_t place = lane / 8 * 128 + lane % 4 * 32 + lane / 4 % 2 * 8;
        int first = 0;
#pragma unroll 1
        do {
#pragma unroll
            for (int source = first, s = 0; s < TOGETHER; s++, source++) {
#pragma unroll
                for (int i = 0; i < CELLS; i++) {
                    const int group = i / 2 % GROUPS, column = i % 2, batch = i / (2 * GROUPS);
                    const float2 part =
                        read_shared_pair_if(source < a.cluster && 2 * batch * WARPS < tokens,
                                            block.partials(source * a.owned_pairs + pair) +
                                                batch * WARPS * Block::PAIR_BYTES + group * 512 + place + 16 * column);
                    values[2 * (2 * batch * GROUPS + group) + column] += part.x;
                    values[2 * ((2 * batch + 1) * GROUPS + group) + column] += part.y;
                }
            }
            first += TOGETHER;
        } while (first < a.cluster);
    }

    __device__ __forceinline__ void store_moments(const float (&values)[2 * CELLS]) const
    {
        float moments[4 * BATCH] = {};
#pragma unroll
        for (int i = 0; i < 2 * CELLS; i++) {
            const float value = is_inside(i / 2) ? values[i] : 0;
            moments[i / (2 * GROUPS) * 2] += value;
            moments[i / (2 * GROUPS) * 2 + 1] += value * value;
        }
        const int lane = lane_index(), token = token_of(lane / 2 * GROUPS);
        const int64_t row = blockIdx.y * a.gemm.m + block.first_owned_row + 2 * pair + token;
        store_if(lane < 4 * BATCH && token < tokens, a.gemm.y_moments + 2 * row + lane % 2,
                 lanes_sum_each<WARP>(moments));
    }

    __device__ __forceinline__ row_statistics row_of(int cell) const
    {
        return block.statistics()[2 * pair + (cell < 2 * GROUPS || token_of(cell) < tokens ? token_of(cell) : 0)];
    }

    __device__ __forceinline__ float2 constants_of(split_constant which, int cell) const
    {
        return reinterpret_cast<float2 *>(block.constants(which))[cell % GROUPS * WARP + lane_index()];
    }

    __device__ __forceinline__ float2 widened_residual(int cell, bool may_be_fp32) const
    {
        if (Block::FP32 || (may_be_fp32 && a.y_bytes == 4))
            return residuals[cell];
        const uint32_t stored = __float_as_uint(residuals[cell].x);
        return a.gemm.y.dtype == GW_F16 ? unpack<f16>(stored) : unpack<bf16>(stored);
    }

    __device__ __forceinline__ uint32_t narrowed(float first, float second) const
    {
        const uint32_t as_f16 = pack<f16>(first, second), as_bf16 = pack<bf16>(first, second);
        return a.gemm.y.dtype == GW_F16 ? as_f16 : as_bf16;
    }

    template <bool IS_USUAL>
    __device__ __forceinline__ void store(int cell, float first, float second) const
    {
        if constexpr (IS_USUAL) {
            store_if(is_inside(cell), address_of<f16, uint32_t>(y, a.y_row_bytes, cell), narrowed(first, second));
        } else {
            const bool is_fp32 = Block::FP32 || a.y_bytes == 4;
            float *wide = address_of<float, float>(y, a.y_row_bytes, cell);
            store_if(is_fp32 && a.pairs_are_aligned && is_inside(cell), reinterpret_cast<float2 *>(wide),
                     {first, second});
            store_if(is_fp32 && !a.pairs_are_aligned && is_inside(cell), wide, first);
            store_if(is_fp32 && !a.pairs_are_aligned && is_inside(cell, 1), wide + 1, second);
            if constexpr (!Block::FP32) {
                uint16_t *narrow = address_of<f16, uint16_t>(y, a.y_row_bytes, cell);
                const uint32_t both = narrowed(first, second);
                store_if(!is_fp32 && is_inside(cell), narrow, static_cast<uint16_t>(both));
                store_if(!is_fp32 && is_inside(cell, 1), narrow + 1, static_cast<uint16_t>(both >> 16));
            }
        }
    }

    template <bool IS_USUAL, bool ADDS_RESIDUAL>
    __device__ __forceinline__ void finish_batch(const float2 (&scales)[GROUPS], const float2 (&biases)[GROUPS]) const
    {
        float values[2 * CELLS] = {};
        row_statistics rows[2 * BATCH];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; i++)
            rows[i] = row_of(i * GROUPS);
        add_partials(values);
#pragma unroll
        for (int i = 0; i < CELLS; i++) {
            const float2 scale = scales[i % GROUPS], bias = biases[i % GROUPS];
            values[2 * i] = values[2 * i] * (scale.x * rows[i / GROUPS].x_scale) + bias.x;
            values[2 * i + 1] = values[2 * i + 1] * (scale.y * rows[i / GROUPS].x_scale) + bias.y;
        }
        if constexpr (!Block::FP32) {
            activate(a.curve, values);
        } else if (a.gemm.activation != GW_IDENTITY) {
#pragma unroll
            for (float &value : values)
                value = gw_activation_apply(a.gemm.activation, value);
        }
#pragma unroll
        for (int i = 0; i < CELLS; i++) {
            if constexpr (ADDS_RESIDUAL) {
                const row_statistics &row = rows[i / GROUPS];
                const float2 stored = widened_residual(i, !IS_USUAL), gain = constants_of(COLUMN_GAIN, i);
                values[2 * i] += (stored.x * row.residual_scale + row.residual_offset) * gain.x;
                values[2 * i + 1] += (stored.y * row.residual_scale + row.residual_offset) * gain.y;
            }
            store<IS_USUAL>(i, values[2 * i], values[2 * i + 1]);
        }
        if (a.gemm.y_moments)
            store_moments(values);
    }

    template <bool IS_USUAL, bool ADDS_RESIDUAL>
    __device__ __forceinline__ void finish_batches()
    {
        constexpr int STEP = 2 * BATCH * WARPS;
        /* Idle warps wait too: the block's memory must outlive the sums that are on their way to it. */
        barrier_wait(block.sums_arrived(), 0);
        if (Block::SENDS_IN_BULK && a.cluster > 1)
            cluster_arrive();
        float2 scales[GROUPS], biases[GROUPS];
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            scales[i] = constants_of(COLUMN_SCALE, i);
            biases[i] = constants_of(COLUMN_BIAS, i);
        }
#pragma unroll 1
        for (; tokens > 0; tokens -= STEP, pair += STEP / 2) {
            float2 following[CELLS];
            if constexpr (LOOPS && ADDS_RESIDUAL)
                load_residuals(following, STEP);
            finish_batch<IS_USUAL, ADDS_RESIDUAL>(scales, biases);
            if constexpr (!LOOPS)
                break;
            y += static_cast<uint64_t>(STEP) * a.y_row_bytes;
            residual += static_cast<uint64_t>(STEP) * a.residual_row_bytes;
#pragma unroll
            for (int i = 0; i < (ADDS_RESIDUAL ? CELLS : 0); i++)
                residuals[i] = following[i];
        }
        /* And it must outlive the copies that read it. */
        if (Block::SENDS_IN_BULK && a.cluster > 1)
            cluster_wait();
    }

    /* After load_residuals(residuals, 0). */
    __device__ __forceinline__ void finish()
    {
        if constexpr (!Block::FP32) {
            if (a.y_bytes == 2 && a.pairs_are_aligned)
                return a.gemm.residual.data ? finish_batches<true, true>() : finish_batches<true, false>();
        }
        finish_batches<false, true>();
    }
};
