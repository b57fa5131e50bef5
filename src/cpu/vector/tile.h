/* The product under both GEMM and attention: C = A B or C += A B, for a tile of C that stays in registers.
 *
 * The tile has up to TILE_ROWS rows of two vectors. Each step along the depth loads a row of B, and broadcasts an
 * element of A for each row. Like its neighbours, this header is included after an instruction set's vector.h. */
#pragma once

#include "cpu/panels.h"
#include "cpu/vector/blocks.h"

#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum { TILE_COLUMNS = 2 * LANES, TILE_PANELS = TILE_COLUMNS / GW_PANEL_WIDTH, PACKED_QUAD = TILE_ROWS * GW_QUAD };

_Static_assert(GW_TALLEST_TILE % TILE_ROWS == 0 && GW_WIDEST_TILE % TILE_COLUMNS == 0, "blocks hold whole tiles");

/* Memory to fetch while multiplying: `count` addresses `step` bytes apart for each quad, in each of B's panels. */
typedef struct lookahead {
    const char *at;
    int64_t panel, step, count;
} lookahead;

typedef struct tile_product {
    int64_t rows, depth;
    const float *a;
    int64_t a_stride; /* between steps, where A is transposed */
    const float *b;
    int64_t b_panel; /* from B's first panel to its second, where a tile spans two */
    float *c;        /* [rows, TILE_COLUMNS] */
    bool accumulate;
    lookahead ahead;
} tile_product;

/* Stores up to TILE_ROWS rows as [ceil(depth / 4), TILE_ROWS, 4]: one stream to read, and no transposing to write. */
static void pack_rows(float *packed, const float *rows, int64_t stride, int64_t count, int64_t depth)
{
    int64_t column = 0;
    for (; column + GW_QUAD <= depth; column += GW_QUAD, packed += PACKED_QUAD)
        for (int64_t row = 0; row < count; row++)
            memcpy(packed + row * GW_QUAD, rows + row * stride + column, GW_QUAD * sizeof(float));
    for (int64_t i = 0; column + i < depth; i++)
        for (int64_t row = 0; row < count; row++)
            packed[row * GW_QUAD + i] = rows[row * stride + column + i];
}

ALWAYS_INLINE void multiply_step(vec sums[][2], int rows, const float *a, int64_t a_row, const float *b, int64_t b_half)
{
    vec left = vec_load(b), right = vec_load(b + b_half);
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        vec element = vec_splat(a[row * a_row]);
        sums[row][0] = vec_accumulate(sums[row][0], element, left);
        sums[row][1] = vec_accumulate(sums[row][1], element, right);
    }
}

ALWAYS_INLINE void fetch_ahead(lookahead *ahead)
{
    for (int64_t i = 0; i < ahead->count; i++, ahead->at += ahead->step) {
        __builtin_prefetch(ahead->at, 0, 2);
        if (TILE_PANELS == 2)
            __builtin_prefetch(ahead->at + ahead->panel, 0, 2);
    }
}

/* `rows` and `transposed` are constants, so that the loops over rows unroll and the sums become registers. */
ALWAYS_INLINE void multiply_rows(const tile_product *product, int rows, bool transposed)
{
    const int64_t a_row = transposed ? 1 : GW_QUAD, a_step = transposed ? product->a_stride : 1;
    const int64_t a_quad = transposed ? GW_QUAD * a_step : PACKED_QUAD;
    const int64_t b_step = transposed ? TILE_COLUMNS : GW_PANEL_WIDTH;
    const int64_t b_half = TILE_PANELS == 2 && !transposed ? product->b_panel : LANES;
    const float *a = product->a, *b = product->b;
    lookahead ahead = product->ahead;
    vec sums[TILE_ROWS][2];
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++)
        sums[row][0] = sums[row][1] = vec_splat(0);

    int64_t left = product->depth;
    for (; left >= GW_QUAD; left -= GW_QUAD, a += a_quad) {
        if (!transposed)
            fetch_ahead(&ahead);
#pragma GCC unroll 4
        for (int step = 0; step < GW_QUAD; step++, b += b_step)
            multiply_step(sums, rows, a + step * a_step, a_row, b, b_half);
    }
#pragma GCC unroll 1
    for (; left > 0; left--, a += a_step, b += b_step)
        multiply_step(sums, rows, a, a_row, b, b_half);

    float *c = product->c;
    const bool accumulate = product->accumulate;
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++, c += TILE_COLUMNS) {
        vec_store(c, accumulate ? vec_load(c) + sums[row][0] : sums[row][0]);
        vec_store(c + LANES, accumulate ? vec_load(c + LANES) + sums[row][1] : sums[row][1]);
    }
}

ALWAYS_INLINE void multiply_any_rows(const tile_product *product, bool transposed)
{
#define MULTIPLY_IF(height)                                                                                            \
    if (product->rows == (height))                                                                                     \
        multiply_rows(product, (height), transposed);
    FOR_EACH_TILE_HEIGHT(MULTIPLY_IF)
#undef MULTIPLY_IF
}

/* A is as pack_rows() leaves it, and B is in panels. */
static __attribute__((noinline)) void multiply_packed(const tile_product *product)
{
    multiply_any_rows(product, false);
}

/* A is stored as [depth, rows], and B as [depth, TILE_COLUMNS]. */
static __attribute__((noinline)) void multiply_transposed(const tile_product *product)
{
    multiply_any_rows(product, true);
}
