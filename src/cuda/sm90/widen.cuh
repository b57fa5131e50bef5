/* Reading slabs of e4m3 from shared memory as 16-bit operands of multiply_warp().
 *
 * ldmatrix cannot pair a byte with its 16-bit partner, so each lane takes a quarter of the slab's 128 k instead, in two
 * pieces of 16, each of which feeds four products. Lanes 2 and 3 of a quad take their pieces in reverse, which keeps
 * the reads of both operands free of bank conflicts. Slabs have the 128B swizzle. */
#pragma once

#include "cuda/gemm_parts.cuh"
#include "cuda/warp_product.cuh"

constexpr int PIECE_PRODUCTS = 4;

/* Which 16 k of the slab this lane's piece (0 or 1) is. */
__device__ __forceinline__ uint32_t piece_place(int piece)
{
    return threadIdx.x % 4 * 2 + (piece ^ threadIdx.x % 4 / 2);
}

/* A piece of a row of e4m3, as 8 words of T. */
template <typename T>
__device__ __forceinline__ void read_widened_piece(uint32_t (&words)[8], uint32_t slab, int row, int piece)
{
    const uint4 stored = read_shared(slab + row * 128 + (piece_place(piece) ^ (row & 7)) * 16);
    const uint32_t fours[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint2 widened = widen_four<T>(fours[i]);
        words[2 * i] = widened.x;
        words[2 * i + 1] = widened.y;
    }
}

/* Half of the same k of a 16-bit row, which takes two slabs of `slab_bytes`, as 4 words. */
__device__ __forceinline__ void read_wide_half(uint32_t *words, uint32_t slabs, int slab_bytes, int row, int piece,
                                               int half)
{
    const uint32_t place = piece_place(piece);
    const uint4 stored =
        read_shared(slabs + place / 4 * slab_bytes + row * 128 + ((place % 4 * 2 + half) ^ (row & 7)) * 16);
    words[0] = stored.x;
    words[1] = stored.y;
    words[2] = stored.z;
    words[3] = stored.w;
}

/* The first operands of a piece's products, from the two rows that a lane holds. */
template <typename T>
__device__ __forceinline__ void read_widened_rows(uint32_t (*a)[4], uint32_t slab, const int (&rows)[2], int piece)
{
#pragma unroll
    for (int r = 0; r < 2; r++) {
        uint32_t words[8];
        read_widened_piece<T>(words, slab, rows[r], piece);
#pragma unroll
        for (int i = 0; i < 8; i++)
            a[i / 2][i % 2 * 2 + r] = words[i];
    }
}
