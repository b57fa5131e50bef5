/* The multiplying warpgroups of a dense GEMM block. gemm_dense.cu has the overview. */
#pragma once

#include "cuda/sm90/dense_general.cuh"
#include "cuda/sm90/wgmma.cuh"

/* What follows the bias. Each is straight-line code, since a branch between the sums would cost registers. */
enum dense_ending { NOTHING, ACTIVATION, RESIDUAL };

/* One thread's share of a tile: two rows of each 64 that its group multiplies, and 8 columns of every chunk. */
template <typename Block>
struct dense_thread {
    using T = typename Block::Operand;
    static constexpr int HALVES = Block::TAKE_TURNS ? 2 : 1;
    static constexpr int SUMS = Block::TILE_N / 2;
    static constexpr int CHUNK = Block::CHUNK;

    const Block &block;
    const dense_arguments &a;
    int warp;             /* among those of the tile */
    uint32_t first_empty; /* in the block that this lane tells when a stage is free; 0 for the other lanes */
    ring_position at;
    tile_origin origin;
    float sums[HALVES][SUMS];
    uint4 *first_result; /* this thread's, in the tile */
    bool rehearsing;     /* on rows past the end, and without any barrier */

    __device__ __forceinline__ void release(int stage) const
    {
        barrier_arrive_if(first_empty != 0, first_empty + 8 * stage);
    }

    __device__ __forceinline__ void begin_tile()
    {
#pragma unroll
        for (int i = 0; i < HALVES * SUMS; i++)
            sums[i / SUMS][i % SUMS] = 0;
        if constexpr (!Block::TAKE_TURNS)
            find_results();
        pin(sums);
    }

    __device__ __forceinline__ void find_results()
    {
        first_result =
            reinterpret_cast<uint4 *>(static_cast<uint16_t *>(a.gemm.y.data) +
                                      (origin.row + 16 * warp + lane_index() / 4) * a.gemm.y.stride + origin.column) +
            lane_index() % 4;
        pin(first_result);
    }

    /* A wait tells laps apart only by parity, so the other group may start only when this one has seen all of its
     * tile's stages arrive. */
    __device__ __forceinline__ void pass_turn(int visit) const
    {
        if (Block::TAKE_TURNS && lane_index() == 0)
            barrier_arrive(block.barrier(Block::TURN + 1 - visit % 2));
    }

    using slab_descriptor = tile_descriptor<GW_SM90_SLAB_BYTES>;

    __device__ __forceinline__ void multiply_slabs(int visit)
    {
        const slab_descriptor first_x(block.stage_address(0) + warp / 4 * 64 * GW_SM90_SLAB_BYTES);
        const slab_descriptor first_w(block.stage_address(0) + Block::X_BYTES);
        if constexpr (Block::PROMOTES)
            promote_slabs(first_x, first_w);
        else
            accumulate_slabs(first_x, first_w, visit);
    }

    /* While this group adds, the tensor cores serve the other. The widest tile has registers for half a slab's sums. */
    __device__ __forceinline__ void promote_slabs(slab_descriptor first_x, slab_descriptor first_w)
    {
        constexpr int PIECES = Block::TILE_N > 192 ? 2 : 1;
        float products[SUMS / PIECES] = {};
        pin(products);
        int left = block.slabs;
#pragma unroll 1
        do {
            const auto x = first_x.plus(at.stage, Block::STAGE_BYTES);
            const auto w = first_w.plus(at.stage, Block::STAGE_BYTES);
            barrier_wait(block.full(at.stage), at.parity);
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++) {
                products_begin();
#pragma unroll
                for (int step = 0; step < GW_SM90_SLAB_BYTES; step += STEP_BYTES)
                    multiply<T>(products, x.at(step), w.at(piece * Block::TILE_N / 2 * GW_SM90_SLAB_BYTES + step),
                                step > 0);
                products_commit();
                products_wait<0>();
                pin(products);
                if (piece == PIECES - 1)
                    release(at.stage);
#pragma unroll
                for (int i = 0; i < SUMS / PIECES; i++)
                    sums[0][piece * SUMS / PIECES + i] += products[i];
                pin(sums);
            }
            advance(at, a.stages);
        } while (--left > 0);
    }

    __device__ __forceinline__ void accumulate_slabs(slab_descriptor first_x, slab_descriptor first_w, int visit)
    {
        int previous = -1;
        int left = block.slabs;
#pragma unroll 1
        do {
            const auto x = first_x.plus(at.stage, Block::STAGE_BYTES);
            const auto w = first_w.plus(at.stage, Block::STAGE_BYTES);
            barrier_wait(block.full(at.stage), at.parity);
            products_begin();
#pragma unroll
            for (int step = 0; step < GW_SM90_SLAB_BYTES; step += STEP_BYTES)
#pragma unroll
                for (int half = 0; half < HALVES; half++)
                    multiply<T>(sums[half], x.at(half * Block::X_BYTES / 2 + step), w.at(step), true);
            products_commit();
            if (--left == 0)
                pass_turn(visit);
            products_wait<1>();
            if (previous >= 0)
                release(previous);
            previous = at.stage;
            advance(at, a.stages);
        } while (left > 0);
        products_wait<0>();
        pin(sums);
        release(previous);
    }

    /* Where k is divided, block w % dividing finishes warp w's rows. Returns whether that is this block. */
    __device__ __forceinline__ bool gather_sums(int owner, int place)
    {
        constexpr int BETWEEN_FOURS = 16 * WARP;
        constexpr int WARP_BYTES = SUMS / 4 * BETWEEN_FOURS;
        const int senders = a.dividing - 1;
        const uint32_t arrived = block.barrier(Block::INBOX + place);
        const uint32_t inbox = block.inbox() + place * senders * WARP_BYTES + 16 * lane_index();
        if (owner != Block::rank()) {
            uint32_t to = in_block(inbox + (Block::rank() - (Block::rank() > owner)) * WARP_BYTES, owner);
#pragma unroll
            for (int i = 0; i < SUMS / 4; i++)
                send_four(to + i * BETWEEN_FOURS, in_block(arrived, owner), sums[0] + 4 * i);
            return false;
        }
        if (lane_index() == 0)
            barrier_expect(arrived, senders * WARP_BYTES);
        barrier_wait(arrived, 0);
#pragma unroll 1
        for (int sender = 0; sender < senders; sender++) {
#pragma unroll
            for (int first = 0; first < SUMS; first += 16) {
                float received[16];
                read_shared(received, inbox + sender * WARP_BYTES + first / 4 * BETWEEN_FOURS, BETWEEN_FOURS);
#pragma unroll
                for (int i = 0; i < 16; i++)
                    sums[0][first + i] += received[i];
            }
        }
        return true;
    }

    /* Returns whether this block finishes the warp's rows. */
    __device__ __forceinline__ bool sum_tile(int visit, int group, int place)
    {
        wait_for_previous_kernel();
        if (Block::TAKE_TURNS)
            barrier_wait(block.barrier(Block::TURN + group), (visit / 2 + group + 1) % 2);
        multiply_slabs(visit);
        if (!block.divides() || gather_sums(warp - place * a.dividing, place))
            return true;
        if (a.residual_in_ring)
            barrier_wait(block.full(at.stage), at.parity); /* no block may end with a load in flight */
        return false;
    }

    __device__ __forceinline__ void scale_columns(uint32_t constants)
    {
#pragma unroll
        for (int chunk = 0; chunk < Block::CHUNKS; chunk++) {
            float scales[8];
            read_shared(scales, constants + 4 * (2 * Block::TILE_N + chunk * CHUNK) + 32 * (lane_index() % 4));
#pragma unroll
            for (int i = 0; i < 16 * HALVES; i++)
                sums[i / 16][16 * chunk + i % 16] *= scales[i % 16 / 4 * 2 + i % 2];
        }
    }

    /* Kernels for e4m3 serve both 16-bit types of result. */
    __device__ __forceinline__ uint4 pack_results(const float (&y)[8]) const
    {
        if constexpr (IS_E4M3<T>)
            return a.gemm.y.dtype == GW_F16 ? pack_eight<f16>(y) : pack_eight<bf16>(y);
        else
            return pack_eight<T>(y);
    }

    __device__ __forceinline__ void unpack_residual(float (&values)[8], uint4 stored) const
    {
        if constexpr (!IS_E4M3<T>)
            unpack_eight<T>(values, stored);
        else if (a.gemm.y.dtype == GW_F16)
            unpack_eight<f16>(values, stored);
        else
            unpack_eight<bf16>(values, stored);
    }

    /* Two rows at a time and a chunk at a time, which frees the sums' registers in the order that they lie.
     * `residual` holds the addresses of the residual's stages. */
    template <dense_ending ENDING>
    __device__ __forceinline__ void finish_half(int half, uint32_t constants, const uint32_t *residual)
    {
        const int quad_lane = lane_index() % 4;
        const int tile_row = 64 * half + 16 * warp + lane_index() / 4;
        const int rows_inside = static_cast<int>(a.gemm.m) - origin.row - tile_row;
        const int chunks_inside = (static_cast<int>(a.gemm.n) - origin.column) / CHUNK;
        const uint32_t bias = constants + 32 * quad_lane;
        const int swizzled = tile_row * 2 * CHUNK + 16 * (quad_lane ^ lane_index() / 8);
        float statistics[8];
        float moments[4] = {};
        read_shared(statistics, constants + 12 * Block::TILE_N + 16 * tile_row, 8 * 16);
#pragma unroll
        for (int chunk = 0; chunk < Block::CHUNKS; chunk++) {
            float biases[8];
            float gains[8];
            read_shared(biases, bias + 4 * chunk * CHUNK);
            if constexpr (ENDING == RESIDUAL)
                read_shared(gains, bias + 4 * (Block::TILE_N + chunk * CHUNK));
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float y[8];
#pragma unroll
                for (int column = 0; column < 8; column++)
                    y[column] = sums[half][16 * chunk + column / 2 * 4 + 2 * r + column % 2] * statistics[4 * r] +
                                biases[column];
                if constexpr (ENDING == ACTIVATION)
                    activate_by_tail(a.curve, y);
                if constexpr (ENDING == RESIDUAL) {
                    int offset = chunk % Block::CHUNKS_A_STAGE * Block::RESIDUAL_CHUNK_BYTES + 8 * r * 2 * CHUNK;
                    const uint32_t from = residual[chunk / Block::CHUNKS_A_STAGE] + swizzled + offset;
                    float2 part =
                        add_residual(y, read_shared(rehearsing ? constants : from), statistics + 4 * r, gains);
                    moments[2 * r] += chunk < chunks_inside ? part.x : 0;
                    moments[2 * r + 1] += chunk < chunks_inside ? part.y : 0;
                }
                /* A stride of uint4s is 8 rows. */
                store_if(8 * r < rows_inside && chunk < chunks_inside,
                         first_result + (8 * half + r) * a.gemm.y.stride + 4 * chunk, pack_results(y));
            }
        }
        if constexpr (ENDING == RESIDUAL)
            store_moments(a.gemm, moments, origin.row + tile_row, origin.column / Block::TILE_N);
    }

    /* Returns the sum of the results, and of their squares. */
    __device__ __forceinline__ float2 add_residual(float (&y)[8], uint4 stored, const float *statistics,
                                                   const float (&gains)[8]) const
    {
        float added[8];
        float2 moments = {};
        unpack_residual(added, stored);
#pragma unroll
        for (int column = 0; column < 8; column++) {
            y[column] += (added[column] * statistics[1] + statistics[2]) * gains[column];
            moments = {moments.x + y[column], moments.y + y[column] * y[column]};
        }
        return moments;
    }

    template <dense_ending ENDING>
    __device__ __forceinline__ void finish_rows(uint32_t constants, const uint32_t *residual = nullptr)
    {
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            finish_half<ENDING>(half, constants, residual);
    }

    __device__ __forceinline__ void finish_with_residual(uint32_t constants)
    {
        uint32_t residual[Block::RESIDUAL_STAGES];
        ring_position held = at;
#pragma unroll
        for (uint32_t &address : residual) {
            if (!rehearsing)
                barrier_wait(block.full(held.stage), held.parity);
            address = block.stage_address(held.stage);
            advance(held, a.stages);
        }
        finish_rows<RESIDUAL>(constants, residual);
        __syncwarp();
        if (rehearsing)
            return;
#pragma unroll
        for (int i = 0; i < Block::RESIDUAL_STAGES; i++, advance(at, a.stages))
            release(at.stage);
    }

    __device__ __forceinline__ void finish(int visit)
    {
        /* A rehearsal reads the constants of a second tile, which nothing writes. */
        const uint32_t constants = block.constants(rehearsing ? 1 : visit);
        if constexpr (Block::TAKE_TURNS)
            find_results();
        if (!rehearsing)
            barrier_wait(block.barrier(Block::PREPARED + visit % 2), visit / 2 % 2);
        if constexpr (Block::IS_GENERAL) {
            finish_generally<Block>(a, sums[0], origin, 16 * warp + lane_index() / 4, constants);
        } else {
            if (a.scales_columns)
                scale_columns(constants);
            if (block.residual_stages() > 0)
                finish_with_residual(constants);
            else if (a.curve.form == activation_curve::TAIL)
                finish_rows<ACTIVATION>(constants);
            else
                finish_rows<NOTHING>(constants);
        }
        if (!rehearsing)
            barrier_arrive(block.barrier(Block::FINISHED + visit % 2));
    }
};

/* `warp` counts from the first multiplying warp. */
template <typename Block>
__device__ __forceinline__ void multiply_tiles(const Block &block, int warp)
{
    constexpr bool TAKE_TURNS = Block::TAKE_TURNS;
    const dense_arguments &a = block.a;
    const int group = warp / 4;
    int place = block.divides() ? a.by_dividing.into(warp) : 0;
    pin(place);
    uint32_t first_empty =
        lane_index() < a.sharing ? in_block(block.empty(0), a.sharing > 1 ? lane_index() : Block::rank()) : 0;
    pin(first_empty);
    dense_thread<Block> thread = {block, a, TAKE_TURNS ? warp % 4 : warp, first_empty, {0, 0}};
    block.for_each_tile([&](tile_origin origin, int visit) {
        if (TAKE_TURNS && visit % 2 != group) {
            int ahead = thread.at.stage + block.slabs;
            int laps = a.by_stages.into(ahead);
            thread.at = {ahead - laps * a.stages, thread.at.parity ^ laps % 2};
            return;
        }
        /* One loop, since a rehearsal must run the very instructions that will count. */
#pragma unroll 1
        for (int left = Block::REHEARSES && a.one_round ? 1 : 0; left >= 0; left--) {
            if constexpr (Block::REHEARSES)
                pin(left);
            thread.rehearsing = left > 0;
            thread.origin = {thread.rehearsing ? static_cast<int>(a.gemm.m) : origin.row, origin.column};
            thread.begin_tile();
            if (thread.rehearsing || thread.sum_tile(visit, group, place))
                thread.finish(visit);
        }
    });
}
