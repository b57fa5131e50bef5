/* What the roles of a dense GEMM block share: its arguments, its shared memory and its walk over the tiles.
 * gemm_dense.cu has the overview. */
#pragma once

#include "cuda/sm90/gemm_epilogue.cuh"
#include "cuda/sm90/tma.cuh"
#include "problem/sm90_shapes.h"

struct dense_arguments {
    CUtensorMap x_map, w_map, residual_map;
    gw_gemm_problem gemm;
    activation_curve curve;
    folded_norms norms;
    int row_tiles, column_groups; /* a cluster takes one row tile and one group of column tiles at a time */
    int slabs, stages;
    int sharing;  /* blocks with neighbouring columns that share their loads of X */
    int dividing; /* or blocks that divide k */
    divisor by_dividing, by_band_tiles, by_last_height, by_stages;
    uint64_t w_policy;
    bool residual_in_ring;
    bool one_round;      /* no block has a second tile */
    bool scales_columns; /* w has a scale a row */
    gw_scales w_scale;   /* or this one for all */
    float alpha;
    int admitting_slab;   /* counted through a block's tiles; negative: none */
    int prefetched_slabs; /* of the first tile's W, after those that the ring holds */
};

using dense_kernel = void (*)(dense_arguments);

enum class dense_variant {
    USUAL,
    TAKING_TURNS,
    GENERAL /* the epilogue is the one that takes anything, and the rows of W keep their order */
};

/* Each has a translation unit. NULL for a tile that is not built. */
using dense_kernel_finder = dense_kernel(const gw_tactic &tactic, dense_variant variant);
dense_kernel_finder dense_kernel_for_f16, dense_kernel_for_bf16, dense_kernel_for_e4m3, dense_kernel_for_fast_e4m3;

enum dense_mode {
    TOGETHER, /* each group multiplies 64 rows of a tile */
    IN_TURNS, /* each multiplies a whole tile */
    PROMOTING /* together, adding each slab's products to FP32 sums */
};

/* Tiles are walked down bands of this many row tiles, so that those in flight share both operands in L2. */
constexpr int DENSE_BAND = 8;

struct tile_origin {
    int row, column;
};

/* A quad's sums and sums of squares for an upper row and the one 8 below. By the whole warp. */
__device__ __forceinline__ void store_moments(const gw_gemm_problem &gemm, const float (&moments)[4], int upper_row,
                                              int part)
{
    const int row = upper_row + lane_index() % 4 / 2 * 8;
    store_if(gemm.y_moments && row < static_cast<int>(gemm.m),
             reinterpret_cast<uint32_t *>(gemm.y_moments) + 2 * (part * gemm.m + row) + lane_index() % 2,
             __float_as_uint(lanes_sum_each<4>(moments)));
}

/* The general epilogue has kernels of its own: unused among the others, it costs BERT 3% in instruction misses. */
template <typename T, int TILE_M_, int TILE_N_, dense_mode MODE, bool IS_GENERAL_ = false>
struct dense_block {
    using Operand = T;
    static constexpr int TILE_M = TILE_M_;
    static constexpr int TILE_N = TILE_N_;
    static constexpr bool TAKE_TURNS = MODE == IN_TURNS;
    static constexpr bool PROMOTES = MODE == PROMOTING;
    static constexpr bool IS_GENERAL = IS_GENERAL_;
    static constexpr bool REHEARSES = !IS_GENERAL && GW_SM90_DENSE_IS_LIGHT(TILE_M, TILE_N);
    static constexpr int THREADS = (1 + TILE_M / 64) * GROUP;
    static constexpr int TILE_WARPS = TAKE_TURNS ? 4 : TILE_M / 16; /* that multiply one tile */
    static constexpr int PREPARING_WARPS = 2;
    static constexpr bool HANDS_OVER_REGISTERS = TAKE_TURNS || TILE_N >= (PROMOTES ? 128 : 192);
    static constexpr int SUPPLIER_REGISTERS = TAKE_TURNS && TILE_N == 192 ? 24 : 40;
    static constexpr bool CAN_DIVIDE_K = !TAKE_TURNS && GW_SM90_DENSE_CAN_DIVIDE_K(TILE_N);

    static constexpr int SLAB = GW_SM90_SLAB_BYTES / sizeof(T);
    static constexpr int X_BYTES = TILE_M * GW_SM90_SLAB_BYTES;
    static constexpr int STAGE_BYTES = (TILE_M + TILE_N) * GW_SM90_SLAB_BYTES;
    static constexpr int CHUNK = GW_SM90_DENSE_CHUNK;
    static constexpr int CHUNKS = TILE_N / CHUNK;
    static constexpr int RESIDUAL_CHUNK_BYTES = TILE_M * CHUNK * 2;
    static constexpr int CHUNKS_A_STAGE = STAGE_BYTES / RESIDUAL_CHUNK_BYTES;
    static constexpr int RESIDUAL_STAGES = (CHUNKS + CHUNKS_A_STAGE - 1) / CHUNKS_A_STAGE;

    /* Where each array of barriers begins. */
    enum {
        FULL = 0,
        EMPTY = GW_SM90_MAX_STAGES,
        TURN = 2 * EMPTY,
        PREPARED = TURN + 2,
        FINISHED = PREPARED + 2,
        INBOX = FINISHED + 2
    };

    struct tile_constants {
        float bias[TILE_N], gain[TILE_N], scale[TILE_N];
        row_statistics rows[TILE_M];
    };

    const dense_arguments &a;
    uint32_t shared;
    int first_slab, slabs;

    __device__ __forceinline__ explicit dense_block(const dense_arguments &arguments)
        : a(arguments), shared(shared_base())
    {
        first_slab = divides() ? a.by_dividing.into(rank() * a.slabs) : 0;
        slabs = divides() ? a.by_dividing.into((rank() + 1) * a.slabs) - first_slab : a.slabs;
    }

    __device__ __forceinline__ bool divides() const
    {
        return CAN_DIVIDE_K && a.dividing > 1;
    }

    static __device__ __forceinline__ int rank()
    {
        return static_cast<int>(blockIdx.x);
    }

    __device__ __forceinline__ uint32_t barrier(int index) const
    {
        return shared + 8 * index;
    }

    __device__ __forceinline__ uint32_t full(int stage) const
    {
        return barrier(FULL + stage);
    }

    __device__ __forceinline__ uint32_t empty(int stage) const
    {
        return barrier(EMPTY + stage);
    }

    __device__ __forceinline__ uint32_t stage_address(int stage) const
    {
        return shared + GW_SM90_HEADER_BYTES + stage * STAGE_BYTES;
    }

    __device__ __forceinline__ uint32_t constants(int visit) const
    {
        return stage_address(a.stages) + visit % 2 * sizeof(tile_constants);
    }

    __device__ __forceinline__ uint32_t inbox() const
    {
        return constants(0) + 2 * sizeof(tile_constants);
    }

    __device__ __forceinline__ int residual_stages() const
    {
        return !TAKE_TURNS && !IS_GENERAL && a.residual_in_ring ? RESIDUAL_STAGES : 0;
    }

    /* By one lane of each warp. */
    __device__ __forceinline__ void set_up(int warp) const
    {
        if (warp == 0) {
            prefetch_map(a.w_map);
            prefetch_map(a.x_map);
        } else if (warp == 1) {
            barrier_init<GW_SM90_MAX_STAGES>(full(0), 2);
        } else if (warp == 2) {
            barrier_init<GW_SM90_MAX_STAGES>(empty(0), a.sharing * TILE_WARPS);
        } else if (warp == 3) {
            barrier_init<2>(barrier(TURN), 4);
            barrier_init<2>(barrier(PREPARED), PREPARING_WARPS * WARP);
            barrier_init<2>(barrier(FINISHED), TILE_WARPS * WARP);
            barrier_init<4>(barrier(INBOX), 1);
        } else if (warp == 4 && a.residual_in_ring) {
            prefetch_map(a.residual_map);
        }
        publish_barriers();
    }

    __device__ __forceinline__ tile_origin locate(int tile) const
    {
        int band = a.by_band_tiles.into(tile);
        int within = tile - band * DENSE_BAND * a.column_groups;
        int height = min(DENSE_BAND, a.row_tiles - band * DENSE_BAND);
        int group = height == DENSE_BAND ? within / DENSE_BAND : a.by_last_height.into(within);
        return {(band * DENSE_BAND + within - group * height) * TILE_M,
                (a.sharing > 1 ? group * a.sharing + rank() : group) * TILE_N};
    }

    /* Where a slab of W lies in its map. */
    __device__ __forceinline__ void find_weights(int (&at)[5], tile_origin origin, int slab) const
    {
        at[0] = (first_slab + slab) * SLAB;
        at[1] = IS_GENERAL ? origin.column : 0;
        at[2] = at[3] = 0;
        at[4] = IS_GENERAL ? 0 : origin.column / CHUNK;
    }

    /* Calls visit(origin, number) for this block's tiles. The first runs even if it is dead, so that its loads need not
     * wait for the live count. */
    template <typename Visit>
    __device__ __forceinline__ void for_each_tile(Visit visit) const
    {
        int tile = static_cast<int>(blockIdx.y);
        tile_origin origin = locate(tile);
#pragma unroll 1
        for (int number = 0;; number++) {
            visit(origin, number);
            do {
                tile += static_cast<int>(gridDim.y);
                if (tile >= a.row_tiles * a.column_groups)
                    return;
                origin = locate(tile);
                wait_for_previous_kernel();
            } while (a.gemm.live_rows && origin.row >= *a.gemm.live_rows);
        }
    }
};
