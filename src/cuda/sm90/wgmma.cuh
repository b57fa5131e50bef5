/* Warpgroup matrix products: sums[64, N] += a[64, 32 bytes] b[N, 32 bytes]^T.
 *
 * A thread holds N / 2 sums. Sum v of lane l in warp w is at row 16 w + l / 4 + 8 (v / 2 % 2) and column
 * 8 (v / 4) + 2 (l % 4) + v % 2. The order of use is begin, products, commit, wait; the sums and any operand
 * registers must not be touched in between. */
#pragma once

#include "cuda/access.cuh"
#include "cuda/numbers.cuh"

/* Names a tile of rows of ROW_BYTES (64 or 128), swizzled as TMA leaves them. Only the low word varies, so that
 * stepping through a tile costs one addition. */
template <int ROW_BYTES>
struct tile_descriptor {
    uint32_t low;

    __device__ __forceinline__ explicit tile_descriptor(uint32_t address) : low(1 << 16 | (address & 0x3FFFF) / 16)
    {
    }

    __device__ __forceinline__ tile_descriptor plus(int count, int bytes_each) const
    {
        tile_descriptor moved = *this;
        moved.low += count * (bytes_each / 16);
        return moved;
    }

    /* For a transposed operand wider than one row: how far apart its slabs lie. */
    __device__ __forceinline__ tile_descriptor with_slabs(int bytes_apart) const
    {
        tile_descriptor wide = *this;
        wide.low += (bytes_apart / 16 - 1) << 16;
        return wide;
    }

    __device__ __forceinline__ uint64_t at(int bytes) const
    {
        constexpr uint64_t SWIZZLE = ROW_BYTES == 128 ? 1 : 2;
        constexpr uint64_t BETWEEN_EIGHT_ROWS = 8 * ROW_BYTES / 16;
        return SWIZZLE << 62 | BETWEEN_EIGHT_ROWS << 32 | (low + static_cast<uint32_t>(bytes) / 16);
    }
};

constexpr int STEP_BYTES = 32; /* of each row, in one product */

__device__ __forceinline__ void products_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void products_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Returns when at most PENDING of the newest committed groups are unfinished. */
template <int PENDING>
__device__ __forceinline__ void products_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* An asm statement must spell out every register, so each width has its list of names and of operands. */
#define GW_NAMES_4 "%0, %1, %2, %3"
#define GW_NAMES_8 GW_NAMES_4 ", %4, %5, %6, %7"
#define GW_NAMES_16 GW_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GW_NAMES_24 GW_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define GW_NAMES_32 GW_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define GW_NAMES_40 GW_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define GW_NAMES_48 GW_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define GW_NAMES_64 GW_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GW_NAMES_80 GW_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GW_NAMES_96 GW_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GW_NAMES_128                                                                                                   \
    GW_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
                "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define GW_FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define GW_SIXTEEN_SUMS(i) GW_FOUR_SUMS(i), GW_FOUR_SUMS((i) + 4), GW_FOUR_SUMS((i) + 8), GW_FOUR_SUMS((i) + 12)
#define GW_SUMS_4 GW_FOUR_SUMS(0)
#define GW_SUMS_8 GW_SUMS_4, GW_FOUR_SUMS(4)
#define GW_SUMS_16 GW_SIXTEEN_SUMS(0)
#define GW_SUMS_24 GW_SUMS_16, GW_FOUR_SUMS(16), GW_FOUR_SUMS(20)
#define GW_SUMS_32 GW_SUMS_16, GW_SIXTEEN_SUMS(16)
#define GW_SUMS_40 GW_SUMS_32, GW_FOUR_SUMS(32), GW_FOUR_SUMS(36)
#define GW_SUMS_48 GW_SUMS_32, GW_SIXTEEN_SUMS(32)
#define GW_SUMS_64 GW_SUMS_48, GW_SIXTEEN_SUMS(48)
#define GW_SUMS_80 GW_SUMS_64, GW_SIXTEEN_SUMS(64)
#define GW_SUMS_96 GW_SUMS_80, GW_SIXTEEN_SUMS(80)
#define GW_SUMS_128 GW_SUMS_96, GW_SIXTEEN_SUMS(96), GW_SIXTEEN_SUMS(112)

#define GW_WGMMA(n, count, types, add, operands, ...)                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #n types             \
                 " {" GW_NAMES_##count "}, " operands "; }"                                                            \
                 : GW_SUMS_##count                                                                                     \
                 : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define GW_WGMMA_16_BIT(...)                                                                                           \
    if constexpr (std::is_same_v<T, f16>)                                                                              \
        GW_WGMMA_TYPED("k16.f32.f16.f16", __VA_ARGS__);                                                                \
    else                                                                                                               \
        GW_WGMMA_TYPED("k16.f32.bf16.bf16", __VA_ARGS__)
#define GW_WGMMA_TYPED(types, n, count, ...) GW_WGMMA(n, count, types, count, __VA_ARGS__)

/* For a width n with `count` sums, followed by the numbers of the next five operands:
 *   multiply()            a and b in shared memory, 16-bit or e4m3
 *   multiply_registers()  a in registers. A 16-bit b may be stored TRANSPOSED, [16, N]; a TF32 one never is. */
#define GW_PRODUCTS(n, count, o1, o2, o3, o4, o5)                                                                      \
    template <typename T>                                                                                              \
    __device__ __forceinline__ void multiply(float (&sums)[count], uint64_t a, uint64_t b, bool accumulate)            \
    {                                                                                                                  \
        if constexpr (IS_E4M3<T>) {                                                                                    \
            GW_WGMMA_TYPED("k32.f32.e4m3.e4m3", n, count, "%" #o1 ", %" #o2 ", p, 1, 1", "l"(a), "l"(b));              \
        } else {                                                                                                       \
            GW_WGMMA_16_BIT(n, count, "%" #o1 ", %" #o2 ", p, 1, 1, 0, 0", "l"(a), "l"(b));                            \
        }                                                                                                              \
    }                                                                                                                  \
    template <typename T, bool TRANSPOSED = true>                                                                      \
    __device__ __forceinline__ void multiply_registers(float (&sums)[count], const uint32_t *a, uint64_t b,            \
                                                       bool accumulate)                                                \
    {                                                                                                                  \
        if constexpr (IS_FP32<T>) {                                                                                    \
            GW_WGMMA_TYPED("k8.f32.tf32.tf32", n, count, GW_REGISTERS_AND_TILE(o1, o2, o3, o4, o5) ", p, 1, 1",        \
                           GW_A_AND_B);                                                                                \
        } else if constexpr (TRANSPOSED) {                                                                             \
            GW_WGMMA_16_BIT(n, count, GW_REGISTERS_AND_TILE(o1, o2, o3, o4, o5) ", p, 1, 1, 1", GW_A_AND_B);           \
        } else {                                                                                                       \
            GW_WGMMA_16_BIT(n, count, GW_REGISTERS_AND_TILE(o1, o2, o3, o4, o5) ", p, 1, 1, 0", GW_A_AND_B);           \
        }                                                                                                              \
    }
#define GW_REGISTERS_AND_TILE(o1, o2, o3, o4, o5) "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5
#define GW_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)

GW_PRODUCTS(8, 4, 5, 6, 7, 8, 9)
GW_PRODUCTS(16, 8, 9, 10, 11, 12, 13)
GW_PRODUCTS(32, 16, 17, 18, 19, 20, 21)
GW_PRODUCTS(48, 24, 25, 26, 27, 28, 29)
GW_PRODUCTS(64, 32, 33, 34, 35, 36, 37)
GW_PRODUCTS(80, 40, 41, 42, 43, 44, 45)
GW_PRODUCTS(96, 48, 49, 50, 51, 52, 53)
GW_PRODUCTS(128, 64, 65, 66, 67, 68, 69)
GW_PRODUCTS(160, 80, 81, 82, 83, 84, 85)
GW_PRODUCTS(192, 96, 97, 98, 99, 100, 101)
GW_PRODUCTS(256, 128, 129, 130, 131, 132, 133)
