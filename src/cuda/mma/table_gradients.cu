/* The gradients of attention's bias, relative bias and sinks, for every GPU row. They are summed in a fixed order.
 *
 * Work    A block sums dS, which it computes anew, over tiles of 64 queries and 64 keys; a warp has 16 of the queries.
 *         For the bias, these are all the tiles behind one tile of d_bias, whichever axes are summed. Where that would
 *         leave the GPU idle, blocks divide the sequences and heads, and a second kernel adds their parts.
 *         For the relative bias they are one diagonal of tiles in one head of one sequence, whose scores lie at the
 *         same 127 distances in each. A second kernel gathers each distance's sums.
 *
 * Shared  4 x 64 rows of 144 bytes: a slab each of q, k, d_out and v, and at the end the sums. A word for each score of
 *         the bias. Notes of 32 heads. */
#include "cuda/attention_backward.h"
#include "cuda/block.cuh"
#include "cuda/mma/attention_slots.cuh"
#include "cuda/mma/table_walk.cuh"

namespace
{

constexpr int TILE = GW_TABLE_TILE, THREADS = 2 * TILE;
constexpr int NOTES = 4 * TABLE_SLAB_BYTES + 4 * TILE * TILE, SHARED_BYTES = NOTES + sizeof(table_notes);
constexpr int PITCH = TILE + 8;         /* floats in a row of the sums */
constexpr int DISTANCES = 2 * TILE - 1; /* a diagonal's sums are followed by the distance of the first */

struct table_arguments {
    gw_attention_backward_problem problem;
    gw_statistics_table statistics;
    float *partials;
    bool is_relative;
    gw_bias_sums bias;
    int run, runs; /* the tiles of d_bias that a block takes in turn, and the blocks along a row of them */
    uint32_t query_slots, diagonals, query_tiles_each, key_tiles_each;
};

__device__ __forceinline__ summed_scores behind_bias_tile(const table_arguments &a)
{
    const gw_attention_problem &p = a.problem.forward;
    const gw_score_gradient &d_bias = a.problem.d_bias;
    uint32_t rest = blockIdx.x;
    auto take = [&](int64_t extent) {
        const uint32_t index = rest % static_cast<uint32_t>(extent);
        rest /= static_cast<uint32_t>(extent);
        return static_cast<int>(index);
    };
    auto take_range = [&](int64_t blocks, int tiles, int64_t stride) {
        const int first = take(blocks) * tiles * TILE;
        return gw_range{first, stride ? first + TILE : GW_MAX_POSITION};
    };
    summed_scores own = {};
    own.keys = take_range(a.runs, a.run, d_bias.key_stride);
    own.queries = take_range(a.bias.query_tiles, 1, d_bias.query_stride);
    own.head = take(a.bias.heads);
    own.sequence = take(a.bias.sequences);
    own.part = static_cast<int>(rest);
    own.heads = d_bias.head_stride ? 1 : p.heads;
    const int64_t pairs = (d_bias.batch_stride ? 1 : p.sequences) * own.heads;
    own.first = static_cast<int>(pairs * own.part / a.bias.parts);
    own.end = static_cast<int>(pairs * (own.part + 1) / a.bias.parts);
    return own;
}

/* The main diagonal counts among those that start from a tile of queries. */
__device__ __forceinline__ summed_scores along_diagonal(const table_arguments &a)
{
    const gw_attention_problem &p = a.problem.forward;
    const uint32_t slot = blockIdx.x % a.diagonals;
    const bool from_keys = slot >= a.query_slots;
    const side_tile tile = from_keys ? tile_in_slot<TILE, true>(p, slot - a.query_slots, a.key_tiles_each)
                                     : tile_in_slot<TILE>(p, slot, a.query_tiles_each);
    const bool exists = tile.rows.first < tile.rows.end && (!from_keys || tile.rows.first > 0);
    const int query = from_keys ? 0 : tile.rows.first, key = from_keys ? tile.rows.first : 0;
    return {tile.sequence.index,
            static_cast<int>(blockIdx.x / a.diagonals),
            1,
            0,
            exists ? 1 : 0,
            {query, GW_MAX_POSITION},
            {key, key + TILE},
            true,
            0};
}

/* Kahan's sum: a plain one would double the error of an FP32 gradient. Inlined, it slows the walk by 5%. */
__device__ __noinline__ float sum_along(const float *first, int step, int count)
{
    float sum = 0, excess = 0;
    for (int i = 0; i < count; i++, first += step) {
        const float term = *first - excess, next = sum + term;
        excess = next - sum - term;
        sum = next;
    }
    return sum;
}

/* Where the block's results go: d_bias, or its part of the contiguous FP32 partial sums. */
__device__ __forceinline__ gw_score_gradient bias_target(const table_arguments &a, int part)
{
    const gw_score_gradient &d_bias = a.problem.d_bias;
    if (a.bias.parts == 1)
        return d_bias;
    const int64_t head_stride = int64_t{d_bias.queries} * d_bias.keys;
    return {a.partials + part * a.bias.elements,
            a.bias.heads * head_stride,
            head_stride,
            d_bias.keys,
            1,
            d_bias.queries,
            d_bias.keys};
}

__device__ __forceinline__ int64_t index_in(const gw_score_gradient &table, int64_t sequence, int64_t head,
                                            int64_t query, int64_t key)
{
    return sequence * table.batch_stride + head * table.head_stride + query * table.query_stride +
           key * table.key_stride;
}

__device__ __forceinline__ void write_bias_tile(const table_arguments &a, const summed_scores &own, float *sums)
{
    const int thread = static_cast<int>(threadIdx.x);
    if (a.problem.d_bias.key_stride == 0) {
        if (thread < TILE)
            sums[thread * PITCH] = sum_along(sums + thread * PITCH, 1, TILE);
        __syncthreads();
    }
    if (a.problem.d_bias.query_stride == 0) {
        if (thread < TILE)
            sums[thread] = sum_along(sums + thread, PITCH, TILE);
        __syncthreads();
    }
    const gw_score_gradient to = bias_target(a, own.part);
    const gw_dtype dtype = a.bias.parts == 1 ? a.problem.forward.bias_dtype : GW_F32;
    const int rows = min(TILE, to.queries - own.queries.first), columns = min(TILE, to.keys - own.keys.first);
    const int64_t first = index_in(to, own.sequence, own.head, own.queries.first, own.keys.first);
    if (to.key_stride == 1) {
        const gw_matrix tile = {gw_matrix_at({to.data, 0, dtype}, 0, first), to.query_stride, dtype};
        const int column = thread % (TILE / OCTET) * OCTET;
        for (int row = thread / (TILE / OCTET); row < rows; row += THREADS / (TILE / OCTET)) {
            octet eight;
            read_eight(eight.values, sums + row * PITCH + column);
            write_octet(tile, row, column, columns, eight);
        }
    } else {
        const int column = thread % TILE;
        for (int row = thread / TILE; row < rows && column < columns; row += THREADS / TILE)
            write_element(to.data, dtype, first + row * to.query_stride + column * to.key_stride,
                          sums[row * PITCH + column]);
    }
}

/* Distances past the reach are folded into the reach here, so that the gathering has one sum to read for each. */
__device__ __forceinline__ void write_diagonal(const table_arguments &a, const summed_scores &own, float *sums)
{
    const gw_attention_problem &p = a.problem.forward;
    const int thread = static_cast<int>(threadIdx.x), reach = p.relative.reach, lead = thread - (TILE - 1);
    float *by_distance = sums + TILE * PITCH;
    by_distance[thread] = sum_along(sums + (lead < 0 ? -lead * PITCH : lead), PITCH + 1, TILE - abs(lead));
    __syncthreads();
    const int lowest = own.keys.first - own.queries.first - gw_sequence_of(&p, own.sequence).diagonal - (TILE - 1);
    const int start = gw_clamp(lowest, -reach, reach), distance = start + thread;
    const int first = distance == -reach ? 0 : max(distance - lowest, 0);
    const int last = distance == reach ? DISTANCES - 1 : min(distance - lowest, DISTANCES - 1);
    const float sum = sum_along(by_distance + min(first, DISTANCES), 1, distance > reach ? 0 : last - first + 1);
    a.partials[int64_t{blockIdx.x} * THREADS + thread] = thread == DISTANCES ? __int_as_float(start) : sum;
}

__device__ __forceinline__ void write_sums(const table_arguments &a, const summed_scores &own, const tile_scores &sums,
                                           float *tile)
{
    float *lanes_first = tile + (16 * warp_index() + lane_index() / 4) * PITCH + lane_index() % 4 * 2;
#pragma unroll
    for (int v = 0; v < TILE / 2; v += 2)
        *reinterpret_cast<float2 *>(lanes_first + v / 2 % 2 * 8 * PITCH + v / 4 * 8) = {sums[0][v], sums[0][v + 1]};
    __syncthreads();
    if (a.is_relative)
        write_diagonal(a, own, tile);
    else
        write_bias_tile(a, own, tile);
}

/* Into L2: the two ends of each row of the block's next tile. */
__device__ __forceinline__ void prefetch_next_bias(const table_arguments &a, const summed_scores &own)
{
    const gw_attention_problem &p = a.problem.forward;
    const int thread = static_cast<int>(threadIdx.x);
    const int query = own.queries.first + thread / 2, key = own.keys.end + thread % 2 * (TILE - 1);
    const int64_t index = gw_score_index(&p.bias, own.sequence, own.head, query, key);
    if (query < p.bias.queries && key < p.bias.keys)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char *>(p.bias.data) +
                                                      index * gw_dtype_size(p.bias_dtype)));
}

template <typename Shape>
__global__ void __launch_bounds__(THREADS, IS_TURING ? 1 : 3) sum_gradients(const __grid_constant__ table_arguments a)
{
    if constexpr (Shape::IS_BUILT) {
        wait_for_previous_kernel();
        const uint32_t shared = shared_base();
        table_notes &notes = *shared_pointer<table_notes>(shared + NOTES);
        if (warp_index() == 0) {
            const summed_scores own = a.is_relative ? along_diagonal(a) : behind_bias_tile(a);
            if (lane_index() == 0)
                notes.own = own;
        }
        __syncthreads();
#pragma unroll 1
        for (int number = 0;; number++) {
            tile_scores sums = {};
            if (number + 1 < a.run)
                prefetch_next_bias(a, notes.own);
            table_walk<Shape>{a.problem, a.problem.forward, a.statistics, notes, shared}.run(sums, number > 0);
            write_sums(a, notes.own, sums, shared_pointer<float>(shared));
            const gw_range next = {notes.own.keys.end, notes.own.keys.end + TILE};
            if (number + 1 >= a.run || next.first >= a.problem.d_bias.keys)
                break;
            __syncthreads();
            if (threadIdx.x == 0)
                notes.own.keys = next;
            __syncthreads();
        }
    }
}

/* A thread an element of d_bias. */
__global__ void __launch_bounds__(THREADS) add_bias_parts(const __grid_constant__ table_arguments a)
{
    const gw_score_gradient &d_bias = a.problem.d_bias;
    const uint32_t element = blockIdx.x * THREADS + threadIdx.x, heads = static_cast<uint32_t>(a.bias.heads);
    const uint32_t row = element / d_bias.keys, head = row / d_bias.queries;
    wait_for_previous_kernel();
    if (element >= a.bias.elements)
        return;
    const float sum =
        sum_along(a.partials + element, static_cast<int>(a.bias.elements), static_cast<int>(a.bias.parts));
    write_element(d_bias.data, a.problem.forward.bias_dtype,
                  index_in(d_bias, head / heads, head % heads, row % d_bias.queries, element % d_bias.keys), sum);
}

/* A warp an element of d_relative. */
__global__ void __launch_bounds__(THREADS) gather_distances(const __grid_constant__ table_arguments a)
{
    const gw_attention_problem &p = a.problem.forward;
    const int64_t width = 2 * int64_t{p.relative.reach} + 1;
    const int64_t element = int64_t{blockIdx.x} * (THREADS / WARP) + warp_index(), head = element / width;
    const int distance = static_cast<int>(element % width) - p.relative.reach;
    wait_for_previous_kernel();
    if (head >= p.heads)
        return;
    float sum = 0;
    for (uint32_t slot = lane_index(); slot < a.diagonals; slot += WARP) {
        const float *sums = a.partials + (head * a.diagonals + slot) * THREADS;
        const int index = distance - __float_as_int(sums[DISTANCES]);
        sum += index >= 0 && index < DISTANCES ? sums[index] : 0;
    }
    sum = lanes_sum<WARP>(sum);
    if (lane_index() == 0)
        a.problem.d_relative[element] = sum;
}

constexpr int SINK_THREADS = 1024;

/* A block a head. */
__global__ void __launch_bounds__(SINK_THREADS) sum_sinks(const __grid_constant__ table_arguments a)
{
    __shared__ float partial[SINK_THREADS / WARP];
    wait_for_previous_kernel();
    const float sink = a.problem.forward.sinks[blockIdx.x];
    float sum = 0;
    for (int64_t row = threadIdx.x; row < a.statistics.rows; row += SINK_THREADS) {
        const gw_stored_statistics own = a.statistics.data[blockIdx.x * a.statistics.rows + row];
        sum -= own.share * expf(gw_weight_exponent(sink, own.lse)) * own.delta;
    }
    sum = block_sum(sum, partial);
    if (threadIdx.x == 0)
        a.problem.d_sinks[blockIdx.x] = sum;
}

/* A block's start takes as long as a step, so where few heads are summed it takes several tiles. */
int run_of(const gw_device &device, const gw_attention_problem &p, const gw_bias_sums &sums)
{
    constexpr int STEPS = 8, BLOCKS_A_PROCESSOR = 12;
    const int64_t summed = p.sequences / sums.sequences * (p.heads / sums.heads);
    return static_cast<int>(gw_max(1, gw_min(STEPS / summed, sums.tiles / BLOCKS_A_PROCESSOR / device.processors)));
}

template <typename Shape>
gw_status launch_tables(const gw_stream *stream, const gw_attention_backward_problem *problem,
                        gw_statistics_table statistics, gw_error *err)
{
    const gw_attention_problem &p = problem->forward;
    table_arguments a = {*problem, statistics, reinterpret_cast<float *>(statistics.data + statistics.rows * p.heads)};
    auto run = [&](void (*kernel)(table_arguments), int64_t blocks, int threads, int shared_bytes) {
        return launch(stream, kernel, {dim3(blocks), threads, shared_bytes, 0}, a, err);
    };
    if (problem->d_bias.data) {
        const gw_bias_sums &sums = a.bias = gw_bias_sums_of(stream->device, problem);
        a.run = run_of(*stream->device, p, sums);
        a.runs = static_cast<int>(gw_ceil_div(sums.key_tiles, a.run));
        GW_TRY(run(sum_gradients<Shape>, sums.sequences * sums.heads * sums.query_tiles * a.runs * sums.parts, THREADS,
                   SHARED_BYTES));
        if (sums.parts > 1)
            GW_TRY(run(add_bias_parts, gw_ceil_div(sums.elements, THREADS), THREADS, 0));
    }
    if (problem->d_relative) {
        a.is_relative = true;
        a.run = 1;
        a.query_slots = static_cast<uint32_t>(gw_query_slots(&p, TILE));
        a.diagonals = static_cast<uint32_t>(gw_relative_diagonals(&p));
        a.query_tiles_each = tiles_each_of(p.queries, TILE);
        a.key_tiles_each = tiles_each_of(p.keys, TILE);
        GW_TRY(run(sum_gradients<Shape>, int64_t{a.diagonals} * p.heads, THREADS, SHARED_BYTES));
        GW_TRY(run(gather_distances, gw_ceil_div(p.heads * (2 * int64_t{p.relative.reach} + 1), THREADS / WARP),
                   THREADS, 0));
    }
    return problem->d_sinks ? run(sum_sinks, p.heads, SINK_THREADS, 0) : GW_OK;
}

} // namespace

gw_status gw_table_gradients(const gw_stream *stream, const gw_attention_backward_problem *problem,
                             gw_statistics_table statistics, gw_error *err)
{
    if (problem->forward.dtype == GW_F32)
        return launch_tables<table_shape<float, true>>(stream, problem, statistics, err);
    return problem->forward.dtype == GW_F16 ? launch_tables<table_shape<f16, true>>(stream, problem, statistics, err)
                                            : launch_tables<table_shape<bf16, true>>(stream, problem, statistics, err);
}

gw_status gw_table_gradients_simt(const gw_stream *stream, const gw_attention_backward_problem *problem,
                                  gw_statistics_table statistics, gw_error *err)
{
    return launch_tables<table_shape<float, false>>(stream, problem, statistics, err);
}
