/* The GEMM for few rows, and for FP32: one tile a cluster, whose blocks divide k between them.
 *
 * wgmma always takes 64 rows, so we compute Y^T: W supplies the rows, and the tokens go in the narrow dimension.
 *
 * Work    A warpgroup multiplies each 64 rows of W. After them come a warp that loads, one that reads the rows'
 *         statistics and, for FP32, two that extract the low bits of X. Each block then sends its partial sums to
 *         the block that owns those tokens, which adds them by rank, so every run gives the same bits.
 *
 * Shared  offset  bytes                   holds                                written by     read by
 *              0  1K                      full[], empty[], extracted[], sums   mbarriers
 *             1K  stages x (TILE_N x 128  W, 128B swizzle                      TMA            wgmma
 *                   + TILE_M x 128        X, 128B swizzle                      TMA            wgmma
 *                   + TILE_M x 128)       FP32 only: the low bits of X         extractors     wgmma
 *           then  ~TILE_M x TILE_N x 4    [rank][owned pair][column] float2    every block    multipliers
 *           then  16 an owned token       row statistics                       its warp       multipliers
 *
 * FP32    x w = x_hi w_hi + x_lo w_hi + x_hi w_lo in TF32, with W split in registers, so that it is stored once.
 *         Tensor cores truncate as they accumulate, so each slab's sum is added to the total outside them.
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. Dead rows are computed like live ones: a bucket
 *         has few of them, and reading the live count would delay every load. */
#include "cuda/sm90/gemm_epilogue.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "problem/sm90_shapes.h"

namespace
{

constexpr int SLAB_BYTES = GW_SM90_SLAB_BYTES;
constexpr int EXTRACTORS = 2;

struct split_arguments {
    CUtensorMap x_map, w_map;
    gw_gemm_problem gemm;
    activation_curve curve;
    folded_norms norms;
    int slabs, stages, cluster;
    int owned_pairs;
    int owner_multiplier; /* pair * this >> 16 is pair / owned_pairs */
    divisor by_cluster;
};

struct header {
    uint64_t full[GW_SM90_MAX_STAGES], empty[GW_SM90_MAX_STAGES], extracted[GW_SM90_MAX_STAGES], sums;
};

template <typename T, int TILE_M, int TILE_N>
struct split_block {
    static constexpr int GROUPS = TILE_N / 64;
    static constexpr int WARPS = 4 * GROUPS;
    static constexpr int THREADS = (WARPS + 2 + (IS_FP32<T> ? EXTRACTORS : 0)) * WARP;
    static constexpr int SLAB = SLAB_BYTES / sizeof(T);
    static constexpr int W_BYTES = TILE_N * SLAB_BYTES;
    static constexpr int X_BYTES = TILE_M * SLAB_BYTES;
    static constexpr int STAGE_BYTES = W_BYTES + (IS_FP32<T> ? 2 : 1) * X_BYTES;
    /* The pairs of tokens that a warp finishes together, to hide each other's latency. */
    static constexpr int BATCH = TILE_M / 2 <= WARPS ? 1 : (TILE_M / 4 <= WARPS || GROUPS > 1 ? 2 : 4);

    /* Two neighbouring columns of one token, as stored. */
    using stored_pair = std::conditional_t<IS_FP32<T>, float2, uint32_t>;

    const split_arguments &a;
    header *barriers;
    char *ring, *partials;
    row_statistics *statistics;
    int rank, first_slab, slabs, first_column;
    int first_row, first_owned_row, pairs;

    __device__ __forceinline__ split_block(const split_arguments &arguments, char *shared) : a(arguments)
    {
        barriers = reinterpret_cast<header *>(shared);
        ring = shared + GW_SM90_HEADER_BYTES;
        partials = ring + a.stages * STAGE_BYTES;
        statistics =
            reinterpret_cast<row_statistics *>(partials + a.cluster * a.owned_pairs * gw_sm90_split_pair_bytes(TILE_N));
        rank = static_cast<int>(blockIdx.x);
        first_slab = a.by_cluster.into(rank * a.slabs);
        slabs = a.by_cluster.into((rank + 1) * a.slabs) - first_slab;
        first_column = static_cast<int>(blockIdx.y) * TILE_N;
        first_row = static_cast<int>(blockIdx.z) * TILE_M;
        first_owned_row = first_row + 2 * rank * a.owned_pairs;
        pairs = max(0, min(a.owned_pairs, TILE_M / 2 - rank * a.owned_pairs));
    }

    __device__ __forceinline__ void init_barriers() const
    {
        barrier_init<GW_SM90_MAX_STAGES>(shared_address(barriers->full), 1);
        barrier_init<GW_SM90_MAX_STAGES>(shared_address(barriers->empty), WARPS);
        if (IS_FP32<T>)
            barrier_init<GW_SM90_MAX_STAGES>(shared_address(barriers->extracted), EXTRACTORS);
        barrier_init(shared_address(&barriers->sums), WARPS + 1);
        publish_barriers();
    }

    __device__ __forceinline__ void load_w(int stage, int slab) const
    {
        uint32_t full = shared_address(&barriers->full[stage]);
        barrier_expect(full, W_BYTES + X_BYTES);
        load_box(shared_address(ring) + stage * STAGE_BYTES, full, {a.w_map},
                 {(first_slab + slab) * SLAB, first_column});
    }

    __device__ __forceinline__ void load_x(int stage, int slab) const
    {
        load_box(shared_address(ring) + stage * STAGE_BYTES + W_BYTES, shared_address(&barriers->full[stage]),
                 {a.x_map}, {(first_slab + slab) * SLAB, first_row});
    }

    __device__ __forceinline__ void load() const
    {
        int early = a.gemm.constant_weights ? min(a.stages, slabs) : 0;
#pragma unroll 1
        for (int slab = 0; slab < early; slab++)
            load_w(slab, slab);
        wait_for_previous_kernel();
#pragma unroll 1
        for (int slab = 0; slab < early; slab++)
            load_x(slab, slab);
        admit_next_kernel();
        ring_position at = early == a.stages ? ring_position{0, 1} : ring_position{early, 0};
#pragma unroll 1
        for (int slab = early; slab < slabs; slab++, advance(at, a.stages)) {
            barrier_wait(shared_address(&barriers->empty[at.stage]), at.parity ^ 1);
            load_w(at.stage, slab);
            load_x(at.stage, slab);
        }
    }

    __device__ __forceinline__ void read_statistics() const
    {
        wait_for_previous_kernel();
#pragma unroll 1
        for (int token = lane_index(); token < 2 * pairs; token += WARP)
            statistics[token] = statistics_of_row<12>(a.norms, first_owned_row + token);
        __syncwarp();
        if (lane_index() == 0)
            barrier_expect(shared_address(&barriers->sums), (a.cluster - 1) * pairs * TILE_N * 8);
    }

    __device__ __forceinline__ void extract_low_bits(int thread) const
    {
        ring_position at = {0, 0};
        for (int slab = 0; slab < slabs; slab++, advance(at, a.stages)) {
            float4 *x = reinterpret_cast<float4 *>(ring + at.stage * STAGE_BYTES + W_BYTES) + thread;
            float4 values[X_BYTES / 16 / (EXTRACTORS * WARP)];
            barrier_wait(shared_address(&barriers->full[at.stage]), at.parity);
#pragma unroll
            for (int i = 0; i < GW_COUNT(values); i++)
                values[i] = x[i * EXTRACTORS * WARP];
#pragma unroll
            for (int i = 0; i < GW_COUNT(values); i++)
                x[X_BYTES / 16 + i * EXTRACTORS * WARP] = {below_tf32(values[i].x), below_tf32(values[i].y),
                                                           below_tf32(values[i].z), below_tf32(values[i].w)};
            publish_to_async_proxy();
            __syncwarp();
            if (lane_index() == 0)
                barrier_arrive(shared_address(&barriers->extracted[at.stage]));
        }
    }

    __device__ __forceinline__ void release(int stage) const
    {
        if (lane_index() == 0)
            barrier_arrive(shared_address(&barriers->empty[stage]));
    }

    __device__ __forceinline__ void multiply_16_bit(float (&sums)[TILE_M / 2], int warp) const
    {
        ring_position at = {0, 0};
        int previous = 0;
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, advance(at, a.stages)) {
            uint32_t stage = shared_address(ring) + at.stage * STAGE_BYTES;
            tile_descriptor<SLAB_BYTES> weights(stage + warp / 4 * 64 * SLAB_BYTES);
            tile_descriptor<SLAB_BYTES> tokens(stage + W_BYTES);
            barrier_wait(shared_address(&barriers->full[at.stage]), at.parity);
            products_begin();
#pragma unroll
            for (int step = 0; step < SLAB_BYTES; step += STEP_BYTES)
                multiply<T>(sums, weights.at(step), tokens.at(step), true);
            products_commit();
            /* A stage is handed back only if the loader has a use for it. */
            if (slab > 0 && slab - 1 + a.stages < slabs) {
                products_wait<1>();
                release(previous);
            }
            previous = at.stage;
        }
        products_wait<0>();
        pin(sums);
    }

    __device__ __forceinline__ void multiply_fp32(float (&sums)[TILE_M / 2], int warp) const
    {
        constexpr int STEPS = SLAB_BYTES / STEP_BYTES;
        const int lane = lane_index();
        ring_position at = {0, 0};
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++, advance(at, a.stages)) {
            uint32_t stage = shared_address(ring) + at.stage * STAGE_BYTES;
            uint32_t high[4 * STEPS];
            uint32_t low[4 * STEPS];
            barrier_wait(shared_address(&barriers->full[at.stage]), at.parity);
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                load_fragment(high + 4 * step,
                              stage + (16 * warp + lane % 16) * SLAB_BYTES + ((2 * step + lane / 16) ^ lane % 8) * 16);
#pragma unroll
            for (int i = 0; i < 4 * STEPS; i++)
                split_tf32(__uint_as_float(high[i]), high[i], low[i]);
            pin(high);
            pin(low);

            float slab_sums[TILE_M / 2];
            tile_descriptor<SLAB_BYTES> tokens(stage + W_BYTES);
            barrier_wait(shared_address(&barriers->extracted[at.stage]), at.parity);
            products_begin();
            /* The small terms first, while the sum is small enough to keep their bits. */
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                multiply_registers<T>(slab_sums, low + 4 * step, tokens.at(step * STEP_BYTES), step > 0);
                multiply_registers<T>(slab_sums, high + 4 * step, tokens.at(X_BYTES + step * STEP_BYTES), true);
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                multiply_registers<T>(slab_sums, high + 4 * step, tokens.at(step * STEP_BYTES), true);
            products_commit();
            products_wait<0>();
            pin(slab_sums);
            release(at.stage);
#pragma unroll
            for (int i = 0; i < TILE_M / 2; i++)
                sums[i] += slab_sums[i];
        }
    }

    __device__ __forceinline__ void send_sums(const float (&sums)[TILE_M / 2], int warp) const
    {
        const int lane = lane_index();
        const uint32_t arrived = shared_address(&barriers->sums);
#pragma unroll
        for (int i = 0; i < TILE_M / 8; i++) {
            int pair = 4 * i + lane % 4;
            int owner = pair * a.owner_multiplier >> 16;
            int slot = (rank - owner) * a.owned_pairs + pair;
            float2 *to =
                reinterpret_cast<float2 *>(partials + slot * gw_sm90_split_pair_bytes(TILE_N)) + 16 * warp + lane / 4;
            if (owner == rank) {
                to[0] = {sums[4 * i], sums[4 * i + 1]};
                to[8] = {sums[4 * i + 2], sums[4 * i + 3]};
            } else {
                send_to_block(shared_address(to), arrived, owner, sums[4 * i], sums[4 * i + 1]);
                send_to_block(shared_address(to + 8), arrived, owner, sums[4 * i + 2], sums[4 * i + 3]);
            }
        }
        __syncwarp();
        if (lane == 0)
            barrier_arrive(arrived);
    }

    /* In the epilogue a warp takes BATCH pairs at a time, and a lane two columns of every 64: one stored_pair for each
     * token and group. */
    static constexpr int CELLS = 2 * BATCH * GROUPS;

    struct cell {
        int token, column; /* among the owned tokens; in the matrix */
        bool inside;
    };

    __device__ __forceinline__ cell cell_at(int first_pair, int index) const
    {
        int token = 2 * (first_pair + index / (2 * GROUPS) * WARPS) + index / GROUPS % 2;
        int column = first_column + index % GROUPS * 64 + 2 * lane_index();
        return {token, column,
                token < 2 * pairs && first_owned_row + token < static_cast<int>(a.gemm.m) &&
                    column < static_cast<int>(a.gemm.n)};
    }

    __device__ __forceinline__ stored_pair *address_of(const gw_matrix &matrix, cell c) const
    {
        return reinterpret_cast<stored_pair *>(static_cast<T *>(matrix.data) +
                                               (first_owned_row + c.token) * matrix.stride + c.column);
    }

    __device__ __forceinline__ void load_residuals(stored_pair (&residuals)[CELLS], int first_pair) const
    {
#pragma unroll
        for (int i = 0; i < CELLS; i++) {
            cell c = cell_at(first_pair, i);
            residuals[i] = a.gemm.residual.data && c.inside ? __ldcg(address_of(a.gemm.residual, c)) : stored_pair{};
        }
    }

    /* values[2 i] and values[2 i + 1] are cell i's. */
    __device__ __forceinline__ void add_partials(float (&values)[2 * CELLS], int first_pair) const
    {
#pragma unroll
        for (float &value : values)
            value = 0;
#pragma unroll 2
        for (int source = 0; source < a.cluster; source++) {
#pragma unroll
            for (int i = 0; i < BATCH * GROUPS; i++) {
                int slot = source * a.owned_pairs + min(first_pair + i / GROUPS * WARPS, pairs - 1);
                float4 part = reinterpret_cast<float4 *>(
                    partials + slot * gw_sm90_split_pair_bytes(TILE_N))[i % GROUPS * WARP + lane_index()];
                float *first_token = values + 2 * (i / GROUPS * 2 * GROUPS + i % GROUPS);
                float *second_token = first_token + 2 * GROUPS;
                first_token[0] += part.x;
                second_token[0] += part.y;
                first_token[1] += part.z;
                second_token[1] += part.w;
            }
        }
    }

    __device__ __forceinline__ void store_moments(const float (&values)[2 * CELLS], int first_pair) const
    {
        float moments[4 * BATCH] = {};
#pragma unroll
        for (int i = 0; i < 2 * CELLS; i++) {
            float value = cell_at(first_pair, i / 2).inside ? values[i] : 0;
            moments[i / (2 * GROUPS) * 2] += value;
            moments[i / (2 * GROUPS) * 2 + 1] += value * value;
        }
        float total = lanes_sum_each<WARP>(moments);
        int index = lane_index() % (4 * BATCH);
        int token = 2 * (first_pair + index / 4 * WARPS) + index / 2 % 2;
        if (lane_index() < 4 * BATCH && token < 2 * pairs && first_owned_row + token < a.gemm.m)
            a.gemm.y_moments[(blockIdx.y * a.gemm.m + first_owned_row + token) * 2 + index % 2] = total;
    }

    /* `constants` holds the bias and gain of the lane's columns. */
    __device__ __forceinline__ void finish_pairs(int first_pair, const float2 (&constants)[2 * GROUPS],
                                                 const stored_pair (&residuals)[CELLS]) const
    {
        float values[2 * CELLS];
        row_statistics rows[2 * BATCH];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; i++)
            rows[i] = statistics[min(cell_at(first_pair, i * GROUPS).token, 2 * pairs - 1)];
        add_partials(values, first_pair);
#pragma unroll
        for (int i = 0; i < 2 * CELLS; i++)
            values[i] = values[i] * rows[i / (2 * GROUPS)].x_scale + constants[i % (2 * GROUPS)].x;
        if constexpr (!IS_FP32<T>) {
            activate(a.curve, values);
        } else if (a.gemm.activation != GW_IDENTITY) {
#pragma unroll
            for (float &value : values)
                value = gw_activation_apply(a.gemm.activation, value);
        }
#pragma unroll
        for (int i = 0; i < CELLS; i++) {
            const row_statistics &row = rows[i / GROUPS];
            float2 added = unpack<T>(residuals[i]);
            values[2 * i] += (added.x * row.residual_scale + row.residual_offset) * constants[i % GROUPS * 2].y;
            values[2 * i + 1] += (added.y * row.residual_scale + row.residual_offset) * constants[i % GROUPS * 2 + 1].y;
            cell c = cell_at(first_pair, i);
            if (c.inside)
                store_pair<T>(a.gemm, first_owned_row + c.token, c.column, values[2 * i], values[2 * i + 1]);
        }
        if (a.gemm.y_moments)
            store_moments(values, first_pair);
    }

    __device__ __forceinline__ void multiply_and_finish(int warp) const
    {
        float2 constants[2 * GROUPS];
        stored_pair residuals[CELLS];
        float sums[TILE_M / 2] = {};
        pin(sums);
        if (!a.gemm.constant_weights)
            wait_for_previous_kernel();
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++)
            constants[i] = constants_of_column(a.gemm, first_column + i / 2 * 64 + 2 * lane_index() + i % 2);
        if (a.cluster > 1)
            cluster_wait();
        wait_for_previous_kernel();
        if constexpr (IS_FP32<T>) {
            multiply_fp32(sums, warp);
            load_residuals(residuals, warp);
        } else {
            load_residuals(residuals, warp);
            multiply_16_bit(sums, warp);
        }
        send_sums(sums, warp);

        barrier_wait(shared_address(&barriers->sums), 0);
#pragma unroll 1
        for (int first_pair = warp; first_pair < pairs; first_pair += BATCH * WARPS) {
            stored_pair following[CELLS] = {};
            if (TILE_M / 2 > BATCH * WARPS && a.gemm.residual.data && first_pair + BATCH * WARPS < pairs)
                load_residuals(following, first_pair + BATCH * WARPS);
            finish_pairs(first_pair, constants, residuals);
#pragma unroll
            for (int i = 0; i < CELLS; i++)
                residuals[i] = following[i];
        }
    }
};

/* Registers are capped so that the next kernel's block fits beside this one. */
template <typename T, int TILE_M, int TILE_N>
__global__ void __launch_bounds__(split_block<T, TILE_M, TILE_N>::THREADS,
                                  IS_FP32<T> || TILE_N * TILE_M > 96 * 128 || TILE_N > 128 ? 1 : 2)
    gemm_split(const __grid_constant__ split_arguments a)
{
    using block_type = split_block<T, TILE_M, TILE_N>;
    const block_type block(a, shared_pointer<char>(shared_base()));
    const int warp = warp_index();
    const int helper = warp - block_type::WARPS;

    if (warp == 0 && elect_lane()) {
        block.init_barriers();
    } else if (helper == 0 && elect_lane()) {
        prefetch_map(a.w_map);
        prefetch_map(a.x_map);
    }
    __syncthreads();
    /* No block may send its sums before the others' barriers exist. */
    if (a.cluster > 1)
        cluster_arrive();

    if (helper < 0) {
        block.multiply_and_finish(warp);
    } else if (helper == 0) {
        if (elect_lane())
            block.load();
    } else if (helper == 1) {
        block.read_statistics();
    } else if constexpr (IS_FP32<T>) {
        block.extract_low_bits((helper - 2) * WARP + lane_index());
    }
}

template <typename T, int TILE_M, int TILE_N>
gw_status launch_tile(const gw_stream *stream, const gw_gemm_problem &gemm, const gw_tactic &tactic, gw_error *err)
{
    using block_type = split_block<T, TILE_M, TILE_N>;
    dim3 grid(tactic.cluster, gw_ceil_div(gemm.n, TILE_N), gw_ceil_div(gemm.m, TILE_M));
    split_arguments a = {};
    GW_TRY(gw_slab_map(&a.x_map, gemm.x, gemm.m, gemm.k, TILE_M, err));
    GW_TRY(gw_slab_map(&a.w_map, gemm.w, gemm.n, gemm.k, TILE_N, err));
    a.gemm = gemm;
    a.norms = folded_norms_of(gemm);
    a.curve = curve_of(gemm.activation);
    a.slabs = static_cast<int>(gw_ceil_div(gemm.k, block_type::SLAB));
    a.stages = tactic.stages;
    a.cluster = tactic.cluster;
    a.by_cluster = divisor::of(tactic.cluster);
    a.owned_pairs = gw_sm90_split_owned_pairs(TILE_M, tactic.cluster);
    a.owner_multiplier = static_cast<int>(gw_ceil_div(1 << 16, a.owned_pairs));
    launch_shape shape = {grid, block_type::THREADS, gw_sm90_split_shared_bytes(tactic, IS_FP32<T>),
                          tactic.cluster > 1 ? tactic.cluster : 0};
    return launch(stream, gemm_split<T, TILE_M, TILE_N>, shape, a, err);
}

} // namespace

gw_status gw_gemm_sm90_split(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_gemm_problem &gemm = call->problem.gemm;
    const gw_tactic &tactic = call->tactic;
#define TILE_16_BIT(m, n)                                                                                              \
    if (tactic.tile_m == (m) && tactic.tile_n == (n))                                                                  \
        return (gemm.x.dtype == GW_F16 ? launch_tile<f16, m, n> : launch_tile<bf16, m, n>)(stream, gemm, tactic, err);
    GW_SM90_SPLIT_TILES(TILE_16_BIT)
    return GW_FAIL(err, GW_INVALID, "sm90_split has no %d x %d tile", tactic.tile_m, tactic.tile_n);
}

gw_status gw_gemm_sm90_tf32x3(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_tactic &tactic = call->tactic;
#define TILE_FP32(m, n)                                                                                                \
    if (tactic.tile_m == (m) && tactic.tile_n == (n))                                                                  \
        return launch_tile<float, m, n>(stream, call->problem.gemm, tactic, err);
    GW_SM90_TF32X3_TILES(TILE_FP32)
    return GW_FAIL(err, GW_INVALID, "sm90_tf32x3 has no %d x %d tile", tactic.tile_m, tactic.tile_n);
}
