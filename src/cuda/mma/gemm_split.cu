/* The GEMM for few rows on every GPU from Turing on, with mma.sync. Its job is to stream the weights.
 *
 * Work    A block takes a small square tile, and its eight warps take the slabs of k in turn. Operands go from global
 *         memory straight to registers, several slabs at a time.
 *
 * Shared  Each warp's sums, which the threads that finish the tile add in order.
 *
 * Edges   Rows past m or n repeat the last one, and are not stored. Past k there are zeros. */
#include "cuda/mma/gemm_products.cuh"

namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;

/* This lane's quarters of every eighth row of a tile. */
template <typename Quarter, int TILE>
struct quarters {
    const Quarter *rows[TILE / 8];

    __device__ __forceinline__ quarters(const gw_matrix &matrix, int first_row, int64_t row_count)
    {
#pragma unroll
        for (int i = 0; i < TILE / 8; i++)
            rows[i] = static_cast<const Quarter *>(
                gw_matrix_at(matrix, gw_min(first_row + 8 * i + lane_index() / 4, row_count - 1), 0));
    }

    __device__ __forceinline__ void read(Quarter (&to)[TILE / 8], int quarter, bool inside) const
    {
#pragma unroll
        for (int i = 0; i < TILE / 8; i++)
            to[i] = inside ? rows[i][quarter] : Quarter{};
    }
};

template <typename Product, int TILE>
__device__ __forceinline__ void multiply_slabs(const mma_arguments &a, int first_row, int first_column,
                                               float (&sums)[TILE / 16][TILE / 8][4])
{
    constexpr int TOGETHER = 64 / TILE;
    const quarters<uint4, TILE> x(a.gemm.x, first_row, a.gemm.m);
    const quarters<typename Product::w_quarter, TILE> w(a.gemm.w, first_column, a.gemm.n);
    const int quarters_a_row = static_cast<int>(a.gemm.k) / (Product::ELEMENTS / 4);
#pragma unroll 1
    for (int first = warp_index(); first < a.slabs; first += TOGETHER * WARPS) {
        uint4 x_read[TOGETHER][TILE / 8];
        typename Product::w_quarter w_read[TOGETHER][TILE / 8];
#pragma unroll
        for (int s = 0; s < TOGETHER; s++) {
            const int quarter = 4 * (first + s * WARPS) + lane_index() % 4;
            w.read(w_read[s], quarter, quarter < quarters_a_row);
            x.read(x_read[s], quarter, quarter < quarters_a_row);
        }
        if (a.admitting_slab >= first && a.admitting_slab < first + TOGETHER * WARPS)
            admit_next_kernel();
#pragma unroll
        for (int s = 0; s < TOGETHER; s++) {
#pragma unroll
            for (int i = 0; i < TILE / 16; i++) {
                const auto tokens = Product::prepare(x_read[s][2 * i], x_read[s][2 * i + 1]);
#pragma unroll
                for (int j = 0; j < TILE / 8; j++)
                    Product::add(sums[i][j], tokens, Product::prepare(w_read[s][j]));
            }
        }
    }
}

template <typename Product, int TILE>
__global__ void __launch_bounds__(THREADS) gemm_mma_split(const __grid_constant__ mma_arguments a)
{
    constexpr int STRIDE = TILE + 4;
    constexpr int ACROSS = TILE / OCTET;
    __shared__ __align__(16) float parts[WARPS][TILE][STRIDE];
    const int first_row = static_cast<int>(blockIdx.x) % a.row_tiles * TILE;
    const int first_column = static_cast<int>(blockIdx.x) / a.row_tiles * TILE;
    const int thread = static_cast<int>(threadIdx.x);
    if (first_row == 0)
        prefetch_weights<TILE, THREADS>(a, first_column);
    wait_for_previous_kernel();
    if constexpr (Product::IS_BUILT) {
        if (first_row > 0 && first_row >= live_count(a.gemm.live_rows, a.gemm.m))
            return;
        const octet_finisher finisher(a.gemm, first_column + thread % ACROSS * OCTET);
        float sums[TILE / 16][TILE / 8][4] = {};
        multiply_slabs<Product, TILE>(a, first_row, first_column, sums);
#pragma unroll
        for (int i = 0; i < TILE / 16; i++)
#pragma unroll
            for (int j = 0; j < TILE / 8; j++)
                set_down(&parts[warp_index()][16 * i + lane_index() / 4][8 * j + lane_index() % 4 * 2], STRIDE,
                         sums[i][j]);
        __syncthreads();
        if (thread >= TILE * ACROSS)
            return;
        octet y = {};
#pragma unroll
        for (const auto &of_warp : parts) {
            octet part;
            read_eight(part.values, &of_warp[thread / ACROSS][thread % ACROSS * OCTET]);
            add_to(y, part);
        }
        finisher.finish(first_row + thread / ACROSS, y);
    }
}

template <int TILE>
struct kernels {
    template <typename X, typename W>
    static mma_kernel of()
    {
        return gemm_mma_split<slab_product<X, W>, TILE>;
    }
};

} // namespace

gw_status gw_gemm_mma_split(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const mma_arguments a = mma_arguments_for(call);
    const mma_kernel kernel = call->tactic.tile_m == GW_MMA_LARGE_SPLIT_TILE
                                  ? mma_kernel_for<kernels<GW_MMA_LARGE_SPLIT_TILE>>(a.gemm)
                                  : mma_kernel_for<kernels<GW_MMA_SMALL_SPLIT_TILE>>(a.gemm);
    return launch(stream, kernel, {dim3(a.row_tiles * a.column_tiles), THREADS, 0, 0}, a, err);
}
