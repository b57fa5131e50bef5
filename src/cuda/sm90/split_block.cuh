/* A block of the split GEMM: its share of the work, its shared memory and its loads. gemm_split.cu has the overview. */
#pragma once

#include "cuda/pace.cuh"
#include "cuda/sm90/gemm_epilogue.cuh"
#include "cuda/sm90/tma.cuh"
#include "problem/sm90_split_shapes.h"

constexpr int SLAB_BYTES = GW_SM90_SLAB_BYTES;
constexpr int EXTRACTORS = 2;

enum class split_product { F16, BF16, E4M3, E4M3_FAST, WIDENED_F16, WIDENED_BF16, TF32X3 };

enum split_constant { COLUMN_SCALE, COLUMN_BIAS, COLUMN_GAIN };

struct split_arguments {
    CUtensorMap x_map, w_map;
    gw_gemm_problem gemm;
    activation_curve curve;
    folded_norms norms;
    uint64_t w_policy;
    split_product product;
    int slabs, slab_width; /* of W, in all and in elements */
    int x_slabs;           /* for each of W's */
    int stages, cluster;
    int stage_bytes, stage_units; /* the second in a tile descriptor's, of 16 bytes */
    int partials_offset, constants_offset;
    int owned_pairs;
    int owner_multiplier; /* pair * this >> 16 is pair / owned_pairs */
    divisor by_cluster;
    int clocks_between_slabs;
    float overlap_ratio, prefetch_ratio;
    uint32_t y_bytes, y_row_bytes, residual_row_bytes;
    bool pairs_are_aligned; /* n is even, and y and the residual can be moved two elements at a time */
};

struct split_header {
    uint64_t full[GW_SM90_MAX_STAGES], empty[GW_SM90_MAX_STAGES], extracted[GW_SM90_MAX_STAGES], sums, woken;
};

/* Unlike barrier_passed(), it never waits. */
__device__ __forceinline__ bool barrier_has_passed(uint32_t barrier, int parity)
{
    uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed != 0;
}

template <bool IS_TF32X3, int M, int N>
struct split_block {
    static constexpr bool FP32 = IS_TF32X3;
    static constexpr int TILE_M = M, TILE_N = N;
    static constexpr int GROUPS = TILE_N / 64;
    static constexpr int WARPS = 4 * GROUPS;
    static constexpr int THREADS = (WARPS + 2 + (FP32 ? EXTRACTORS : 0)) * WARP;
    static constexpr bool SENDS_IN_BULK = GW_SM90_SPLIT_SENDS_IN_BULK(TILE_M);
    static constexpr int PAIR_BYTES = GW_SM90_SPLIT_PAIR_BYTES(TILE_N);
    static constexpr int W_BYTES = TILE_N * SLAB_BYTES;
    static constexpr int X_BYTES = TILE_M * SLAB_BYTES;

    const split_arguments &a;
    uint32_t shared;
    int rank, first_slab, slabs, first_column;
    int first_row, first_owned_row, pairs;

    __device__ __forceinline__ split_block(const split_arguments &arguments, uint32_t base) : a(arguments), shared(base)
    {
        rank = static_cast<int>(blockIdx.x);
        first_slab = a.by_cluster.into(rank * a.slabs);
        slabs = a.by_cluster.into((rank + 1) * a.slabs) - first_slab;
        first_column = static_cast<int>(blockIdx.y) * TILE_N;
        first_row = static_cast<int>(blockIdx.z) * TILE_M;
        first_owned_row = first_row + 2 * rank * a.owned_pairs;
        pairs = max(0, min(a.owned_pairs, TILE_M / 2 - rank * a.owned_pairs));
    }

    __device__ __forceinline__ uint32_t full(int stage) const
    {
        return shared + offsetof(split_header, full) + 8 * stage;
    }

    __device__ __forceinline__ uint32_t empty(int stage) const
    {
        return shared + offsetof(split_header, empty) + 8 * stage;
    }

    __device__ __forceinline__ uint32_t extracted(int stage) const
    {
        return shared + offsetof(split_header, extracted) + 8 * stage;
    }

    __device__ __forceinline__ uint32_t sums_arrived() const
    {
        return shared + offsetof(split_header, sums);
    }

    /* Passes once the previous kernel has ended. */
    __device__ __forceinline__ uint32_t woken() const
    {
        return shared + offsetof(split_header, woken);
    }

    __device__ __forceinline__ uint32_t weights(int stage) const
    {
        return shared + GW_SM90_HEADER_BYTES + stage * a.stage_bytes;
    }

    __device__ __forceinline__ uint32_t tokens(int stage) const
    {
        return weights(stage) + W_BYTES;
    }

    /* `slot` is source rank * owned_pairs + owned pair. */
    __device__ __forceinline__ uint32_t partials(int slot) const
    {
        return shared + a.partials_offset + slot * PAIR_BYTES;
    }

    __device__ __forceinline__ float *constants(split_constant which) const
    {
        return shared_pointer<float>(shared + a.constants_offset) + which * TILE_N;
    }

    __device__ __forceinline__ row_statistics *statistics() const
    {
        return shared_pointer<row_statistics>(shared + a.constants_offset + 3 * TILE_N * sizeof(float));
    }

    __device__ __forceinline__ void init_barriers() const
    {
        barrier_init<GW_SM90_MAX_STAGES>(full(0), 1);
        barrier_init<GW_SM90_MAX_STAGES>(empty(0), WARPS * WARP);
        if (FP32)
            barrier_init<GW_SM90_MAX_STAGES>(extracted(0), EXTRACTORS * WARP);
        barrier_init(sums_arrived(), WARP);
        barrier_init(woken(), 1);
        publish_barriers();
    }

    __device__ __forceinline__ void load_w(int stage, int slab) const
    {
        barrier_expect(full(stage), FP32 ? W_BYTES + X_BYTES : a.stage_bytes);
        load_box(weights(stage), full(stage), {a.w_map, a.w_policy},
                 {(first_slab + slab) * a.slab_width, first_column});
    }

    __device__ __forceinline__ void load_x(int stage, int slab) const
    {
        const int k = (first_slab + slab) * a.slab_width;
        load_box(tokens(stage), full(stage), {a.x_map}, {k, first_row});
        if (!FP32 && a.x_slabs == 2)
            load_box(tokens(stage) + X_BYTES, full(stage), {a.x_map}, {k + SLAB_BYTES / 2, first_row});
    }

    __device__ __forceinline__ int early_slabs() const
    {
        return a.gemm.constant_weights ? min(a.stages, slabs) : 0;
    }

    __device__ __forceinline__ int admitting_slab() const
    {
        return a.overlap_ratio < 0 ? -1 : static_cast<int>(static_cast<float>(slabs - 1) * a.overlap_ratio);
    }

    __device__ __forceinline__ void load_early() const
    {
        const int early = early_slabs();
        const int prefetched = early ? static_cast<int>(static_cast<float>(slabs - early) * a.prefetch_ratio) : 0;
        /* FP32's blocks are large, and the next kernel's would pile up on the few multiprocessors that they leave. */
        const int admitting = FP32 ? -1 : admitting_slab();
        pace loads;
#pragma unroll 1
        for (int slab = 0; slab < early + prefetched; slab++) {
            loads.wait(a.clocks_between_slabs, [this] { return barrier_has_passed(woken(), 0); });
            if (slab < early)
                load_w(slab, slab);
            else
                prefetch_box({a.w_map, a.w_policy}, (first_slab + slab) * a.slab_width, first_column);
            if (slab == admitting)
                admit_next_kernel();
        }
    }

    __device__ __forceinline__ void load_rest() const
    {
        const int early = early_slabs(), admitting = admitting_slab();
        wait_for_previous_kernel();
#pragma unroll 1
        for (int slab = 0; slab < early; slab++)
            load_x(slab, slab);
        if (FP32 && admitting >= 0 && admitting < early)
            admit_next_kernel();
        ring_position at = early == a.stages ? ring_position{0, 1} : ring_position{early, 0};
#pragma unroll 1
        for (int slab = early; slab < slabs; slab++, advance(at, a.stages)) {
            barrier_wait(empty(at.stage), at.parity ^ 1);
            load_w(at.stage, slab);
            load_x(at.stage, slab);
            if (slab == admitting)
                admit_next_kernel();
        }
    }

    __device__ __forceinline__ void read_constants() const
    {
        if (!a.gemm.constant_weights)
            wait_for_previous_kernel();
#pragma unroll
        for (int column = lane_index(), i = 0; i < TILE_N / WARP; i++, column += WARP) {
            const float2 bias_and_gain = constants_of_column(a.gemm, first_column + column);
            constants(COLUMN_SCALE)[column] = scale_of_column(a.gemm, first_column + column);
            constants(COLUMN_BIAS)[column] = bias_and_gain.x;
            constants(COLUMN_GAIN)[column] = bias_and_gain.y;
        }
    }

    __device__ __forceinline__ void read_statistics() const
    {
        wait_for_previous_kernel();
        if (lane_index() == 0)
            barrier_arrive(woken());
#pragma unroll 1
        for (int token = lane_index(); token < 2 * pairs; token += WARP) {
            float scale = scale_at(a.gemm.x_scale, first_owned_row + token, a.gemm.m);
            row_statistics row = statistics_of_row<12>(a.norms, first_owned_row + token);
            row.x_scale *= scale;
            statistics()[token] = row;
        }
        const int bytes = SENDS_IN_BULK ? (a.cluster - 1) * pairs * PAIR_BYTES : a.cluster * pairs * TILE_N * 8;
        barrier_expect(sums_arrived(), lane_index() == 0 && a.cluster > 1 ? bytes : 0);
    }
};
