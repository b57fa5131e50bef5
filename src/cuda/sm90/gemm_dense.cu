/* The 16-bit GEMM for many rows: tiles of 128 tokens by TILE_N columns, on persistent blocks.
 *
 * Work    Warpgroup 0 loads; groups 1 and 2 multiply. With several tiles a block they take turns, a whole tile each,
 *         so that one's epilogue runs beside the other's products. Otherwise each takes 64 rows of the same tile.
 *         The blocks of a cluster have the same rows and neighbouring columns; each loads a slice of X for all.
 *
 * Shared  offset  bytes               holds                                  written by  read by
 *              0  1K                  full[], empty[], turn[]                mbarriers
 *             1K  stages x (16K +     X, 128 x 64, 128B swizzle              TMA         wgmma
 *                   TILE_N x 128)     W, TILE_N x 64, 128B swizzle
 *           then  2 x TILE_N x 8      bias and gain of each group's tile     the group   the group
 *
 * Stage   loader:      wait empty[s] -> expect on full[s] -> load W and X
 *         multiplier:  wait full[s] -> 4 steps of wgmma -> wait for the previous stage's -> arrive on its empty[]
 *
 * Output  TMA shuffles each 32 rows of W so that a thread's sums are 8 neighbouring columns. Results and residuals
 *         then move in 16-byte accesses straight between registers and global memory.
 *
 * Edges   TMA fills with zeros past m, n and k; stores are masked. A block's first tile runs even if it is dead, so
 *         that its loads need not wait for the live count. */
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "problem/sm90_shapes.h"

namespace
{

constexpr int TILE_M = GW_SM90_DENSE_ROWS;
constexpr int CHUNK = GW_SM90_DENSE_CHUNK;
constexpr int SLAB = GW_SM90_SLAB_BYTES / 2;
constexpr int X_BYTES = TILE_M * GW_SM90_SLAB_BYTES;
constexpr int THREADS = 3 * GROUP;
/* Tiles are walked down bands of this many row tiles, so that those in flight share both operands in L2. */
constexpr int BAND = 8;

struct dense_arguments {
    CUtensorMap x_map, w_map;
    gw_gemm_problem gemm;
    activation_curve curve;
    upcoming_share upcoming;
    int row_tiles, column_groups; /* a cluster takes one row tile and one group of column tiles at a time */
    int slabs, stages, cluster;
    int knob;
};

struct header {
    uint64_t full[GW_SM90_MAX_STAGES], empty[GW_SM90_MAX_STAGES], turn[2];
};

struct tile_origin {
    int row, column;
};

template <int TILE_N>
__device__ __forceinline__ tile_origin locate(const dense_arguments &a, int tile)
{
    int band = tile / (BAND * a.column_groups);
    int within = tile - band * BAND * a.column_groups;
    int height = min(BAND, a.row_tiles - band * BAND);
    int group = within / height;
    return {(band * BAND + within - group * height) * TILE_M, (group * a.cluster + static_cast<int>(blockIdx.x)) * TILE_N};
}

/* Calls visit(origin) for this block's tiles, in the order that the loader and the multipliers share. */
template <int TILE_N, typename Visit>
__device__ __forceinline__ void for_each_tile(const dense_arguments &a, tile_origin origin, Visit visit)
{
    int tiles = a.row_tiles * a.column_groups;
    int tile = static_cast<int>(blockIdx.y);
    int live = static_cast<int>(live_count(a.gemm.live_rows, a.gemm.m));
    for (;;) {
        visit(origin);
        do {
            tile += static_cast<int>(gridDim.y);
            if (tile >= tiles)
                return;
            origin = locate<TILE_N>(a, tile);
        } while (origin.row >= live);
    }
}

template <int TILE_N>
__device__ __forceinline__ void load_tiles(const dense_arguments &a, header *barriers, uint32_t ring)
{
    constexpr int STAGE_BYTES = X_BYTES + TILE_N * GW_SM90_SLAB_BYTES;
    const int slice_rows = TILE_M / a.cluster;
    const int slice_row = static_cast<int>(blockIdx.x) * slice_rows;
    auto load_w = [&](int stage, int slab, int column) {
        uint32_t full = shared_address(&barriers->full[stage]);
        barrier_expect(full, STAGE_BYTES);
        load_box(ring + stage * STAGE_BYTES + X_BYTES, full, a.w_map, slab * SLAB, 0, 0, 0, column / CHUNK);
    };
    auto load_x = [&](int stage, int slab, int row) {
        uint32_t full = shared_address(&barriers->full[stage]);
        uint32_t to = ring + stage * STAGE_BYTES + slice_row * GW_SM90_SLAB_BYTES;
        if (a.cluster > 1)
            load_box_for_cluster(to, full, a.x_map, slab * SLAB, row + slice_row, a.cluster);
        else
            load_box(to, full, a.x_map, slab * SLAB, row);
    };

    tile_origin first = locate<TILE_N>(a, static_cast<int>(blockIdx.y));
    int early = a.gemm.constant_weights ? min(a.knob & 4 ? 2 : a.stages, a.slabs) : 0;
    for (int slab = 0; slab < early; slab++)
        load_w(slab, slab, first.column);
    wait_for_previous_kernel();

    ring_position at = {0, 0};
    for_each_tile<TILE_N>(a, first, [&](tile_origin origin) {
        for (int slab = 0; slab < a.slabs; slab++, advance(at, a.stages)) {
            if (slab >= early) {
                barrier_wait(shared_address(&barriers->empty[at.stage]), at.parity ^ 1);
                load_w(at.stage, slab, origin.column);
            }
            load_x(at.stage, slab, origin.row);
        }
        early = 0;
    });
    prefetch_upcoming(a.upcoming, blockIdx.y * gridDim.x + blockIdx.x);

    /* The other blocks arrive on our barriers until they have read everything, so those must outlive them. */
    if (a.cluster > 1)
        for (int stage = 0; stage < a.stages; stage++, advance(at, a.stages))
            barrier_wait(shared_address(&barriers->empty[at.stage]), at.parity ^ 1);
}

/* What follows the bias. Each is straight-line code, since a branch between the sums would cost registers. */
enum ending { NOTHING, ACTIVATION, RESIDUAL };

/* A predicate instead of a branch, which would keep the next chunk's arithmetic from overlapping this one's. */
__device__ __forceinline__ void store_if(bool wanted, uint4 *to, uint4 value)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(static_cast<int>(wanted)),
                 "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

/* Volatile, or the compiler would keep the constants in registers from one row to the next, and spill the sums. */
__device__ __forceinline__ void read_constants(float (&values)[8], uint32_t from)
{
#pragma unroll
    for (int i = 0; i < 8; i += 4)
        asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(values[i]), "=f"(values[i + 1]), "=f"(values[i + 2]), "=f"(values[i + 3])
                     : "r"(from + 4 * i));
}

/* One multiplying thread's view of a tile: HALVES x 2 rows, and 8 columns of every chunk. */
template <typename T, int TILE_N, int HALVES>
struct tile_thread {
    static constexpr int ROWS = 2 * HALVES;
    static constexpr int CHUNKS = TILE_N / CHUNK;
    static constexpr bool TAKES_RESIDUAL = HALVES == 1 || GW_SM90_DENSE_CAN_TAKE_TURNS(TILE_N, true);

    float sums[HALVES][TILE_N / 2];
    uint4 residual[2 * HALVES][CHUNKS]; /* arrives while the products run */
    row_statistics statistics;          /* lane q of a quad has those of the quad's row q */
    int first_row, first_column;

    __device__ __forceinline__ int row(int index) const
    {
        return first_row + index / 2 * 64 + index % 2 * 8;
    }

    /* The chunks of this row that lie inside the matrix. */
    __device__ __forceinline__ int chunks_inside(const gw_gemm_problem &gemm, int index) const
    {
        return row(index) < static_cast<int>(gemm.m) ? (static_cast<int>(gemm.n) - first_column + CHUNK - 1) / CHUNK : 0;
    }

    /* The thread's first columns of a row; those of the next chunk are 4 further. */
    __device__ __forceinline__ uint4 *at(const gw_matrix &matrix, int index) const
    {
        return reinterpret_cast<uint4 *>(static_cast<T *>(matrix.data) + row(index) * matrix.stride + first_column);
    }

    __device__ __forceinline__ float &value(int index, int chunk, int column)
    {
        return sums[index / 2][16 * chunk + column / 2 * 4 + index % 2 * 2 + column % 2];
    }

    __device__ __forceinline__ void prepare(const gw_gemm_problem &gemm)
    {
        if constexpr (TAKES_RESIDUAL) {
#pragma unroll
            for (int index = 0; index < ROWS; index++) {
                int chunks = gemm.residual.data ? chunks_inside(gemm, index) : 0;
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++)
                    residual[index][chunk] = chunk < chunks ? __ldcg(at(gemm.residual, index) + 4 * chunk) : uint4{};
            }
        }
        statistics = statistics_of_row(gemm, row(lane_index() % ROWS));
#pragma unroll
        for (int i = 0; i < HALVES * TILE_N / 2; i++)
            sums[i / (TILE_N / 2)][i % (TILE_N / 2)] = 0;
        pin_sums();
    }

    __device__ __forceinline__ void pin_sums()
    {
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            pin(sums[half]);
    }

    __device__ __forceinline__ void multiply_slab(uint32_t x, uint32_t w)
    {
        uint64_t tokens = tile_descriptor<GW_SM90_SLAB_BYTES>(x);
        uint64_t weights = tile_descriptor<GW_SM90_SLAB_BYTES>(w);
        products_begin();
#pragma unroll
        for (int step = 0; step < GW_SM90_SLAB_BYTES; step += STEP_BYTES)
#pragma unroll
            for (int half = 0; half < HALVES; half++)
                multiply<T>(sums[half], tokens + (half * X_BYTES / 2 + step) / 16, weights + step / 16, true);
        products_commit();
    }

    template <ending ENDING>
    __device__ __forceinline__ void finish_row(const dense_arguments &a, int index, uint32_t bias)
    {
        const int chunks = chunks_inside(a.gemm, index);
        const float scale = __shfl_sync(ALL_LANES, statistics.x_scale, index, 4);
        const float residual_scale = ENDING == RESIDUAL ? __shfl_sync(ALL_LANES, statistics.residual_scale, index, 4) : 0;
        const float residual_offset = ENDING == RESIDUAL ? __shfl_sync(ALL_LANES, statistics.residual_offset, index, 4) : 0;
        uint4 *to = at(a.gemm.y, index);
        float2 moments = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            float y[8];
            read_constants(y, bias + 4 * chunk * CHUNK);
#pragma unroll
            for (int column = 0; column < 8; column++)
                y[column] += value(index, chunk, column) * scale;
            if constexpr (ENDING == ACTIVATION)
                activate_by_tail(a.curve, y);
            if constexpr (ENDING == RESIDUAL) {
                float gains[8];
                float added[8];
                float2 part = {};
                read_constants(gains, bias + 4 * (TILE_N + chunk * CHUNK));
                unpack_eight<T>(added, residual[index][chunk]);
#pragma unroll
                for (int column = 0; column < 8; column++) {
                    y[column] += (added[column] * residual_scale + residual_offset) * gains[column];
                    part = {part.x + y[column], part.y + y[column] * y[column]};
                }
                if (chunk < chunks)
                    moments = {moments.x + part.x, moments.y + part.y};
            }
            store_if(chunk < chunks, to + 4 * chunk, pack_eight<T>(y));
        }
        if constexpr (ENDING == RESIDUAL) {
            moments = {lanes_sum<4>(moments.x), lanes_sum<4>(moments.y)};
            if (a.gemm.y_moments && lane_index() % 4 == 0 && chunks > 0)
                reinterpret_cast<float2 *>(a.gemm.y_moments)[first_column / TILE_N * a.gemm.m + row(index)] = moments;
        }
    }

    template <ending ENDING>
    __device__ __forceinline__ void finish(const dense_arguments &a, uint32_t bias)
    {
#pragma unroll
        for (int index = 0; index < ROWS; index++)
            finish_row<ENDING>(a, index, bias);
    }
};

template <int TILE_N>
__device__ __forceinline__ void stage_constants(const gw_gemm_problem &gemm, int first_column, float *bias_then_gain)
{
#pragma unroll
    for (int first = 0; first < TILE_N; first += GROUP) {
        int column = first + static_cast<int>(threadIdx.x) % GROUP;
        if (column < TILE_N) {
            float2 constants = constants_of_column(gemm, first_column + column);
            bias_then_gain[column] = constants.x;
            bias_then_gain[TILE_N + column] = constants.y;
        }
    }
}

template <typename T, int TILE_N, bool TAKE_TURNS>
__device__ __forceinline__ void multiply_tiles(const dense_arguments &a, header *barriers, uint32_t ring, float *constants, int warp)
{
    constexpr int STAGE_BYTES = X_BYTES + TILE_N * GW_SM90_SLAB_BYTES;
    constexpr int HALVES = TAKE_TURNS ? 2 : 1;
    const int group = warp / 4 - 1;
    const int lane = lane_index();
    const int group_row = TAKE_TURNS ? 0 : group * 64;
    constants += group * 2 * TILE_N;
    auto release = [&](int stage) {
        uint32_t empty = shared_address(&barriers->empty[stage]);
        if (lane < a.cluster)
            barrier_arrive_in_block(empty, lane);
    };

    tile_origin first = locate<TILE_N>(a, static_cast<int>(blockIdx.y));
    bool staged = a.gemm.constant_weights && !(TAKE_TURNS && group == 1);
    if (staged)
        stage_constants<TILE_N>(a.gemm, first.column, constants);
    wait_for_previous_kernel();

    ring_position at = {0, 0};
    int visits = 0;
    for_each_tile<TILE_N>(a, first, [&](tile_origin origin) {
        int visit = visits++;
        if (TAKE_TURNS && visit % 2 != group) {
            int ahead = at.stage + a.slabs;
            at = {ahead % a.stages, at.parity ^ (ahead / a.stages % 2)};
            return;
        }
        tile_thread<T, TILE_N, HALVES> tile;
        tile.first_row = origin.row + group_row + warp % 4 * 16 + lane / 4;
        tile.first_column = origin.column + lane % 4 * 8;
        tile.prepare(a.gemm);
        if (!staged) {
            sync_threads(1 + group, GROUP);
            stage_constants<TILE_N>(a.gemm, origin.column, constants);
        }
        staged = false;
        sync_threads(1 + group, GROUP);

        if (TAKE_TURNS)
            barrier_wait(shared_address(&barriers->turn[group]), (visit / 2 + group + 1) % 2);
        int previous = 0;
#pragma unroll 1
        for (int slab = 0; slab < a.slabs; slab++, advance(at, a.stages)) {
            uint32_t stage = ring + at.stage * STAGE_BYTES;
            barrier_wait(shared_address(&barriers->full[at.stage]), at.parity);
            tile.multiply_slab(stage + group_row * GW_SM90_SLAB_BYTES, stage + X_BYTES);
            if (TAKE_TURNS && slab == a.slabs - 1 && lane == 0)
                barrier_arrive(shared_address(&barriers->turn[1 - group]));
            products_wait<1>();
            if (slab > 0)
                release(previous);
            previous = at.stage;
        }
        products_wait<0>();
        release(previous);
        tile.pin_sums();
        const uint32_t bias = shared_address(constants + lane % 4 * 8);
        if (tile.TAKES_RESIDUAL && (a.gemm.residual.data || a.gemm.y_moments))
            tile.template finish<RESIDUAL>(a, bias);
        else if (a.curve.form == activation_curve::TAIL)
            tile.template finish<ACTIVATION>(a, bias);
        else
            tile.template finish<NOTHING>(a, bias);
    });
}

template <typename T, int TILE_N, bool TAKE_TURNS>
__global__ void __launch_bounds__(THREADS, 1) gemm_dense(const __grid_constant__ dense_arguments a)
{
    extern __shared__ __align__(1024) char shared[];
    header *barriers = reinterpret_cast<header *>(shared);
    char *ring = shared + GW_SM90_HEADER_BYTES;
    const int warp = warp_index();

    admit_next_kernel();
    if (warp == 0) {
        int lane = lane_index();
        if (lane < a.stages) {
            barrier_init(shared_address(&barriers->full[lane]), 1);
            barrier_init(shared_address(&barriers->empty[lane]), a.cluster * (TAKE_TURNS ? 4 : 8));
        }
        if (lane < 2)
            barrier_init(shared_address(&barriers->turn[lane]), 4);
        publish_barriers();
    } else if (warp == 1 && elect_lane()) {
        prefetch_map(a.w_map);
        prefetch_map(a.x_map);
    }
    __syncthreads();
    if (a.cluster > 1) {
        cluster_arrive();
        cluster_wait();
    }

    if (warp < 4) {
        give_up_registers<24>();
        if (warp == 0 && elect_lane())
            load_tiles<TILE_N>(a, barriers, shared_address(ring));
    } else {
        take_registers<240>();
        float *constants = reinterpret_cast<float *>(ring + a.stages * gw_sm90_dense_stage_bytes(TILE_N));
        multiply_tiles<T, TILE_N, TAKE_TURNS>(a, barriers, shared_address(ring), constants, warp);
    }
}

using dense_kernel = void (*)(dense_arguments);

template <typename T, int TILE_N>
dense_kernel kernel_of_width(bool take_turns)
{
    if constexpr (GW_SM90_DENSE_CAN_TAKE_TURNS(TILE_N, false))
        if (take_turns)
            return gemm_dense<T, TILE_N, true>;
    return gemm_dense<T, TILE_N, false>;
}

template <typename T>
dense_kernel kernel_for(int tile_n, bool take_turns)
{
#define TILE(n) \
    if (tile_n == (n)) \
        return kernel_of_width<T, n>(take_turns);
    GW_SM90_DENSE_TILES(TILE)
    return nullptr;
}

/* Row 8 j + 2 q + e of each 32 in shared memory is row 8 q + 2 j + e of w: the quad's lane q gets 8 neighbours. */
gw_status map_shuffled_weights(CUtensorMap *map, const gw_gemm_problem &gemm, int tile_n, gw_error *err)
{
    int64_t row = gemm.w.stride;
    const gw_axis axes[] = {{gemm.k, 1, SLAB}, {2, row, 2}, {4, 8 * row, 4}, {4, 2 * row, 4}, {gemm.n / CHUNK, CHUNK * row, tile_n / CHUNK}};
    return gw_tensor_map(map, gemm.w.data, gemm.w.dtype, axes, GW_COUNT(axes), err);
}

} // namespace

gw_status gw_gemm_sm90_dense(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_gemm_problem &gemm = call->problem.gemm;
    const gw_tactic &tactic = call->tactic;
    dense_arguments a = {};
    GW_TRY(gw_slab_map(&a.x_map, gemm.x, gemm.m, gemm.k, TILE_M / tactic.cluster, err));
    GW_TRY(map_shuffled_weights(&a.w_map, gemm, tactic.tile_n, err));
    a.gemm = gemm;
    a.curve = curve_of(gemm.activation);
    a.row_tiles = static_cast<int>(gw_ceil_div(gemm.m, TILE_M));
    a.column_groups = static_cast<int>(gw_ceil_div(gemm.n, tactic.tile_n) / tactic.cluster);
    a.slabs = static_cast<int>(gw_ceil_div(gemm.k, SLAB));
    a.stages = tactic.stages;
    a.cluster = tactic.cluster;
    a.knob = getenv("GW_KNOBS") ? atoi(getenv("GW_KNOBS")) : 0;

    int tiles = a.row_tiles * a.column_groups;
    int rounds = static_cast<int>(gw_ceil_div(tiles, gw_sm90_resident_clusters(stream->device, tactic.cluster)));
    int clusters = static_cast<int>(gw_ceil_div(tiles, rounds));
    a.upcoming = share_upcoming(gemm, static_cast<int64_t>(clusters) * tactic.cluster);
    bool turns = rounds > 1 && GW_SM90_DENSE_CAN_TAKE_TURNS(tactic.tile_n, gemm.residual.data || gemm.y_moments) && !KNOB(8);
    dense_kernel kernel = gemm.x.dtype == GW_F16 ? kernel_for<f16>(tactic.tile_n, turns) : kernel_for<bf16>(tactic.tile_n, turns);
    if (!kernel)
        return GW_FAIL(err, GW_INVALID, "sm90_dense has no tile %d columns wide", tactic.tile_n);
    launch_shape shape = {dim3(tactic.cluster, clusters), THREADS, gw_sm90_dense_shared_bytes(tactic), tactic.cluster};
    return launch(stream, kernel, shape, a, err);
}
