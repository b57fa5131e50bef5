/* The GEMM for a few rows of a small layer, where only latency counts.
 *
 * A block's weights all wait in registers before the previous kernel ends. What remains is one trip to L2 for X, a few
 * products and one barrier; every address is computed beforehand, since a lone warp needs several clocks an
 * instruction. It uses mma.sync, because the warps of a wgmma cannot divide k. Operands in e4m3 are widened to 16 bits,
 * the weights before the wait.
 *
 * Work    A block takes TILE_N rows of W and TILE_M tokens, and computes Y^T. Each warp loads and multiplies SLABS x 64
 *         of k on its own. Further warps, one for 8 tokens, read the rows' statistics. Then a thread adds up the
 *         warps' sums for 2 tokens x 2 columns, and finishes them.
 *
 * Shared  offset  bytes                                      holds
 *              0  512                                        an mbarrier a warp
 *            512  512                                        row statistics
 *             1K  SLABS x max(TILE_M, TILE_N) x 128 a warp   in turn: W and X, with the 128B swizzle, and the warp's
 *                                                            sums, [pair of tokens][pair of columns] float4
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. Dead rows are computed like live ones. */
#include "cuda/sm90/gemm_epilogue.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/widen.cuh"
#include "problem/sm90_split_shapes.h"

namespace
{

constexpr int SLAB_BYTES = GW_SM90_SLAB_BYTES;
constexpr int STATISTICS_OFFSET = GW_SM90_HEADER_BYTES / 2;

struct resident_arguments {
    CUtensorMap x_map, w_map;
    gw_gemm_problem gemm;
    activation_curve curve;
    folded_norms norms;
    int multiplying_warps, working_warps; /* the first of which multiply, and the first of which finish */
};

/* A tile's SLABS count 64 of k each, which e4m3 stores in half as many. */
template <typename T>
__host__ __device__ constexpr int stored_slabs(int slabs)
{
    return IS_E4M3<T> ? slabs / 2 : slabs;
}

template <int TILE_M, int TILE_N, int SLABS>
struct resident_tile {
    static constexpr int PAIR_BYTES = 8 * TILE_N + 32; /* the padding spreads a warp's stores over the banks */
    static constexpr int WARP_BYTES = SLABS * (TILE_M > TILE_N ? TILE_M : TILE_N) * SLAB_BYTES;
    static constexpr int FINISHING_WARPS = TILE_M * TILE_N / 4 / WARP;
    static_assert(TILE_M / 2 * PAIR_BYTES <= WARP_BYTES, "the sums reuse the operands' memory");
};

template <typename X, typename W, int TILE_M, int TILE_N, int SLABS>
struct resident_multiplier {
    using tile = resident_tile<TILE_M, TILE_N, SLABS>;
    using operand = std::conditional_t<IS_E4M3<X>, f16, X>;
    static constexpr int TOKEN_GROUPS = TILE_M / 8;
    static constexpr int ROW_GROUPS = TILE_N / 16;

    const resident_arguments &a;
    int warp;
    uint32_t full, memory;
    uint32_t w[ROW_GROUPS][4 * SLABS][4];

    template <typename T>
    __device__ __forceinline__ void start_load(tma_source source, int first_row, int rows) const
    {
        if (elect_lane()) {
            barrier_expect(full, stored_slabs<T>(SLABS) * rows * SLAB_BYTES);
            load_box(memory, full, source, {0, first_row, warp * stored_slabs<T>(SLABS)});
        }
    }

    /* Row g of a product is column 2 g of its 16 and row g + 8 is column 2 g + 1, so a lane's sums are neighbours. */
    __device__ __forceinline__ void take_weights()
    {
        const int lane = lane_index();
        barrier_wait(full, 0);
#pragma unroll
        for (int group = 0; group < ROW_GROUPS; group++) {
            if constexpr (IS_E4M3<W>) {
                const int row = 16 * group + lane / 4 * 2;
#pragma unroll
                for (int piece = 0; piece < SLABS; piece++)
                    read_widened_rows<operand>(w[group] + PIECE_PRODUCTS * piece,
                                               memory + piece / 2 * TILE_N * SLAB_BYTES, {row, row + 1}, piece % 2);
            } else {
                const int row = lane % 8 * 2 + lane / 8 % 2;
#pragma unroll
                for (int step = 0; step < 4 * SLABS; step++)
                    load_fragment(w[group][step], memory + (step / 4 * TILE_N + 16 * group + row) * SLAB_BYTES +
                                                      ((step % 4 * 2 + lane / 16) ^ row % 8) * 16);
            }
        }
        pin(w);
        publish_to_async_proxy();
        __syncwarp();
    }

    /* The second operands of four products, in the order of k that the weights have. */
    __device__ __forceinline__ void read_tokens(uint32_t (&x)[8], int group, int piece) const
    {
        constexpr int X_BYTES = TILE_M * SLAB_BYTES;
        const int lane = lane_index();
        if constexpr (IS_E4M3<X>) {
            read_widened_piece<operand>(x, memory + piece / 2 * X_BYTES, 8 * group + lane / 4, piece % 2);
        } else if constexpr (IS_E4M3<W>) {
#pragma unroll
            for (int half = 0; half < 2; half++)
                read_wide_half(x + 4 * half, memory + piece / 2 * 2 * X_BYTES, X_BYTES, 8 * group + lane / 4, piece % 2,
                               half);
        } else {
#pragma unroll
            for (int half = 0; half < 2; half++)
                load_fragment(x + 4 * half, memory + piece * X_BYTES + (8 * group + lane % 8) * SLAB_BYTES +
                                                ((4 * half + lane / 8) ^ lane % 8) * 16);
        }
    }

    __device__ __forceinline__ void multiply_tokens() const
    {
        const int lane = lane_index();
        float sums[TOKEN_GROUPS][ROW_GROUPS][4] = {};
        barrier_wait(full, 1);
#pragma unroll
        for (int piece = 0; piece < SLABS; piece++) {
#pragma unroll
            for (int tokens = 0; tokens < TOKEN_GROUPS; tokens++) {
                uint32_t x[8];
                read_tokens(x, tokens, piece);
#pragma unroll
                for (int i = 0; i < PIECE_PRODUCTS * ROW_GROUPS; i++)
                    multiply_warp<operand>(sums[tokens][i % ROW_GROUPS],
                                           w[i % ROW_GROUPS][PIECE_PRODUCTS * piece + i / ROW_GROUPS],
                                           x + i / ROW_GROUPS * 2);
            }
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < TOKEN_GROUPS * ROW_GROUPS; i++) {
            const float *four = sums[i / ROW_GROUPS][i % ROW_GROUPS];
            uint32_t to =
                memory + (i / ROW_GROUPS * 4 + lane % 4) * tile::PAIR_BYTES + (i % ROW_GROUPS * 8 + lane / 4) * 16;
            *shared_pointer<float4>(to) = {four[0], four[1], four[2], four[3]};
        }
    }
};

template <typename T, int TILE_M, int TILE_N, int SLABS>
struct resident_finisher {
    using tile = resident_tile<TILE_M, TILE_N, SLABS>;
    static constexpr int TOKEN_LANES = TILE_N / 2;

    const resident_arguments &a;
    int rows_inside, stores_moment;
    uint32_t sums, statistics;
    float2 constants[2];
    float scales[2];
    const uint32_t *residual_rows[2];
    uint32_t *y_rows[2];
    uint32_t *moment;
    uint32_t residual[2];

    __device__ __forceinline__ void prepare(uint32_t shared)
    {
        const gw_gemm_problem &gemm = a.gemm;
        const int pair = static_cast<int>(threadIdx.x) / TOKEN_LANES;
        const int place = static_cast<int>(threadIdx.x) % TOKEN_LANES;
        const int row = static_cast<int>(blockIdx.y) * TILE_M + 2 * pair;
        const int column = static_cast<int>(blockIdx.x) * TILE_N + 2 * place;
        rows_inside = pair < TILE_M / 2 && column < gemm.n ? static_cast<int>(gemm.m) - row : 0;
        stores_moment = place < 4 && row + place / 2 < gemm.m;
        sums = shared + GW_SM90_HEADER_BYTES + pair * tile::PAIR_BYTES + 16 * place;
        statistics = shared + STATISTICS_OFFSET + 2 * pair * sizeof(row_statistics);
        moment = reinterpret_cast<uint32_t *>(gemm.y_moments) + 2 * (blockIdx.x * gemm.m + row) + place;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            constants[i] = constants_of_column(gemm, column + i);
            scales[i] = scale_of_column(gemm, column + i);
            residual_rows[i] =
                static_cast<const uint32_t *>(gemm.residual.data) + ((row + i) * gemm.residual.stride + column) / 2;
            y_rows[i] = static_cast<uint32_t *>(gemm.y.data) + ((row + i) * gemm.y.stride + column) / 2;
        }
        pin(rows_inside);
        pin(stores_moment);
        pin(sums);
        pin(statistics);
        pin(moment);
        pin(residual_rows);
        pin(y_rows);
    }

    __device__ __forceinline__ void load_residual()
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            residual[i] = load_if(a.gemm.residual.data && i < rows_inside, residual_rows[i]);
    }

    /* y[2 c + t] is token t's column c. */
    __device__ __forceinline__ void add_sums(float (&y)[4]) const
    {
        constexpr int TOGETHER = 6;
        int first = 0;
#pragma unroll 1
        do {
            float4 parts[TOGETHER];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++)
                parts[i] = read_shared_if(first + i < a.multiplying_warps, sums + (first + i) * tile::WARP_BYTES);
#pragma unroll
            for (float4 part : parts) {
                y[0] += part.x;
                y[1] += part.y;
                y[2] += part.z;
                y[3] += part.w;
            }
            first += TOGETHER;
        } while (first < a.multiplying_warps);
    }

    __device__ __forceinline__ void finish() const
    {
        float rows[8];
        float y[4] = {};
        read_shared(rows, statistics);
        add_sums(y);
#pragma unroll
        for (int i = 0; i < 4; i++)
            y[i] = y[i] * (scales[i / 2] * rows[i % 2 * 4]) + constants[i / 2].x;
        activate(a.curve, y);
        float moments[4];
#pragma unroll
        for (int token = 0; token < 2; token++) {
            float2 added = unpack<T>(residual[token]);
            float first = y[token] + (added.x * rows[4 * token + 1] + rows[4 * token + 2]) * constants[0].y;
            float second = y[2 + token] + (added.y * rows[4 * token + 1] + rows[4 * token + 2]) * constants[1].y;
            store_if(token < rows_inside, y_rows[token], pack<T>(first, second));
            moments[2 * token] = rows_inside > 0 ? first + second : 0;
            moments[2 * token + 1] = rows_inside > 0 ? first * first + second * second : 0;
        }
        if constexpr (WARP % TOKEN_LANES == 0)
            if (a.gemm.y_moments)
                store_if(stores_moment != 0, moment, __float_as_uint(lanes_sum_each<TOKEN_LANES>(moments)));
    }
};

__device__ __forceinline__ void read_statistics(const resident_arguments &a, uint32_t shared, int first_row, int token)
{
    wait_for_previous_kernel();
    float scale = scale_at(a.gemm.x_scale, first_row + token, a.gemm.m);
    row_statistics statistics = statistics_of_row<12, 4>(a.norms, first_row + token);
    statistics.x_scale *= scale;
    if (lane_index() % 4 == 0)
        shared_pointer<row_statistics>(shared + STATISTICS_OFFSET)[token] = statistics;
}

template <typename X, typename W, typename Y, int TILE_M, int TILE_N, int SLABS>
__global__ void __launch_bounds__((GW_SM90_RESIDENT_WARP_LIMIT(TILE_N, SLABS) + TILE_M / 8) * WARP)
    gemm_resident(const __grid_constant__ resident_arguments a)
{
    using tile = resident_tile<TILE_M, TILE_N, SLABS>;
    const uint32_t shared = shared_base();
    const int warp = warp_index();
    const int first_row = static_cast<int>(blockIdx.y) * TILE_M;
    /* All of a block's weights are one load, so every overlap ratio means its start. */
    admit_next_kernel();
    if (warp >= a.working_warps) {
        if (elect_lane())
            prefetch_map(a.x_map);
        read_statistics(a, shared, first_row, (warp - a.working_warps) * 8 + lane_index() / 4);
        sync_threads(1, static_cast<int>(blockDim.x));
        return;
    }

    const bool multiplies = warp < a.multiplying_warps;
    resident_multiplier<X, W, TILE_M, TILE_N, SLABS> multiplier = {
        a, warp, shared + 8 * warp, shared + GW_SM90_HEADER_BYTES + warp * tile::WARP_BYTES};
    resident_finisher<Y, TILE_M, TILE_N, SLABS> finisher = {a};
    if (elect_lane()) {
        barrier_init(multiplier.full, 1);
        publish_barriers();
    }
    __syncwarp();
    if (!a.gemm.constant_weights)
        wait_for_previous_kernel();
    if (multiplies)
        multiplier.template start_load<W>({a.w_map, gridDim.y == 1 ? EVICT_FIRST : EVICT_NORMAL},
                                          static_cast<int>(blockIdx.x) * TILE_N, TILE_N);
    finisher.prepare(shared);
    if (multiplies) {
        multiplier.take_weights();
        wait_for_previous_kernel();
        multiplier.template start_load<X>({a.x_map}, first_row, TILE_M);
        finisher.load_residual();
        multiplier.multiply_tokens();
    } else {
        wait_for_previous_kernel();
        finisher.load_residual();
    }
    sync_threads(1, static_cast<int>(blockDim.x));
    if (warp < tile::FINISHING_WARPS)
        finisher.finish();
}

/* A box is several slabs of some rows, one slab after the other. */
gw_status map_slabs(CUtensorMap *map, gw_matrix matrix, int64_t rows, int64_t k, int box_rows, int slabs, gw_error *err)
{
    const int width = SLAB_BYTES / gw_dtype_size(matrix.dtype);
    const gw_axis axes[] = {{width, 1, width}, {rows, matrix.stride, box_rows}, {k / width, width, slabs}};
    return gw_tensor_map(map, matrix.data, matrix.dtype, axes, GW_COUNT(axes), err);
}

template <typename X, typename W, typename Y, int TILE_M, int TILE_N, int SLABS>
gw_status launch_tile(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    using tile = resident_tile<TILE_M, TILE_N, SLABS>;
    const gw_gemm_problem &gemm = call->problem.gemm;
    const dim3 grid(gw_ceil_div(gemm.n, TILE_N), gw_ceil_div(gemm.m, TILE_M));
    resident_arguments a = {{}, {}, gemm, curve_of(gemm.activation), folded_norms_of(gemm)};
    GW_TRY(map_slabs(&a.x_map, gemm.x, gemm.m, gemm.k, TILE_M, stored_slabs<X>(SLABS), err));
    GW_TRY(map_slabs(&a.w_map, gemm.w, gemm.n, gemm.k, TILE_N, stored_slabs<W>(SLABS), err));
    a.multiplying_warps = static_cast<int>(gw_sm90_resident_warps(call->tactic, gemm.k));
    a.working_warps = static_cast<int>(gw_max(a.multiplying_warps, tile::FINISHING_WARPS));
    launch_shape shape = {grid, (a.working_warps + TILE_M / 8) * WARP,
                          GW_SM90_HEADER_BYTES + a.multiplying_warps * tile::WARP_BYTES, 0};
    return launch(stream, gemm_resident<X, W, Y, TILE_M, TILE_N, SLABS>, shape, a, err);
}

template <typename X, typename W, typename Y>
gw_status launch_types(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_tactic &tactic = call->tactic;
#define TILE(m, n, slabs)                                                                                              \
    if (tactic.tile_m == (m) && tactic.tile_n == (n) && tactic.stages == (slabs))                                      \
        return launch_tile<X, W, Y, m, n, slabs>(stream, call, err);
    GW_SM90_RESIDENT_TILES(TILE)
    return GW_FAIL(err, GW_INVALID, "sm90_resident has no %d x %d tile of %d stages", tactic.tile_m, tactic.tile_n,
                   tactic.stages);
}

template <typename Y>
gw_status launch_for_result(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_gemm_problem &gemm = call->problem.gemm;
    if (gemm.x.dtype == GW_E4M3)
        return launch_types<e4m3, e4m3, Y>(stream, call, err);
    return (gemm.w.dtype == GW_E4M3 ? launch_types<Y, e4m3, Y> : launch_types<Y, Y, Y>)(stream, call, err);
}

} // namespace

gw_status gw_gemm_sm90_resident(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    return (call->problem.gemm.y.dtype == GW_F16 ? launch_for_result<f16> : launch_for_result<bf16>)(stream, call, err);
}
