/* A GEMM with FP32 products, on FP32 weights in panels, or on weights of any type in rows (see stored_rows.h).
 *
 * Pack    The threads first copy a pass of x's rows into the order in which tiles read them.
 * Work    A strip is one tile's columns of one block of rows. A task takes a run of strips; early tasks take long runs
 *         and late ones single strips, so that the threads end together even at unequal speeds.
 * Loops   Depth block, then strip, then tile: the weights stay in L1, the rows and partial sums in L2.
 * Fetch   The tiles of a strip share out the fetching of the next one's weights, so memory is never idle or waited for.
 * Order   Each depth block is summed from zero and then added, whatever the threads or instruction set, and on
 *         panels whatever the rows. Dot products add in an order of their own. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/gemm_finish.h"

enum { GROUP_STRIPS = GW_COLUMN_BLOCK / TILE_COLUMNS, FETCHING_TILES = 8, PACKED_FLOATS_PER_TASK = 8192 };

typedef struct gemm_pass {
    const gw_gemm_problem *gemm;
    int64_t first_row, rows;
    int64_t block_rows, strips_across, strips;
    int64_t threads;
    int64_t packed_depth, rows_per_packing;
    bool takes_dots;
    float *packed, *thread_floats;
    gw_row_factors *factors;
} gemm_pass;

/* Neighbouring strips that go through the depth together. Rows count from the start of the pass. */
typedef struct strip_group {
    int64_t row, rows;
    int64_t column, end_column;
    int64_t next_column; /* where this thread is likely to go on */
} strip_group;

/* Up to TILE_ROWS rows, in the order in which tiles read them. */
static void pack_tile(const gemm_pass *pass, int64_t row, int64_t rows)
{
    const gw_matrix x = pass->gemm->x;
    const int64_t k = pass->gemm->k;
    float *packed = pass->packed + row * pass->packed_depth;
    if (x.dtype == GW_F32) {
        pack_rows(packed, gw_matrix_at(x, pass->first_row + row, 0), x.stride, rows, k);
        return;
    }
    for (int64_t depth = 0; depth < k; depth += GW_DEPTH_BLOCK) {
        float wide[TILE_ROWS * GW_DEPTH_BLOCK];
        const int64_t count = gw_min(GW_DEPTH_BLOCK, k - depth);
        for (int64_t i = 0; i < rows; i++)
            gw_widen(wide + i * GW_DEPTH_BLOCK, gw_matrix_at(x, pass->first_row + row + i, depth), x.dtype,
                     (size_t)count);
        pack_rows(packed + depth * TILE_ROWS, wide, GW_DEPTH_BLOCK, rows, count);
    }
}

static void pack_for_dots(const gemm_pass *pass, int64_t row)
{
    const gw_gemm_problem *gemm = pass->gemm;
    float *packed = pass->packed + row * pass->packed_depth;
    gw_widen(packed, gw_matrix_at(gemm->x, pass->first_row + row, 0), gemm->x.dtype, (size_t)gemm->k);
    memset(packed + gemm->k, 0, (size_t)(pass->packed_depth - gemm->k) * sizeof *packed);
}

static void pack_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const gemm_pass *pass = context;
    int64_t first = task * pass->rows_per_packing, end = gw_min(first + pass->rows_per_packing, pass->rows);
    for (int64_t row = first; row < end; row++) {
        pass->factors[row] = factors_of_row(pass->gemm, pass->first_row + row);
        if (pass->takes_dots)
            pack_for_dots(pass, row);
        else if (row % TILE_ROWS == 0)
            pack_tile(pass, row, gw_min(TILE_ROWS, end - row));
    }
}

static void fetch_edges(gw_matrix matrix, int64_t row, int64_t rows, int64_t column)
{
    for (int64_t i = 0; matrix.data && i < rows; i++)
        for (int64_t panel = 0; panel < TILE_PANELS; panel++)
            __builtin_prefetch(gw_matrix_at(matrix, row + i, column + panel * GW_PANEL_WIDTH), 0, 2);
}

/* `row` counts from the start of the pass. */
static void finish_rows(const gemm_pass *pass, const float *sums, int64_t row, int64_t rows, int64_t column)
{
    finish_tile(pass->gemm, &(finished_tile){sums, pass->factors + row, pass->first_row + row, rows, column});
}

static const float *weights_at(const gw_gemm_problem *gemm, int64_t column, int64_t depth)
{
    return (const float *)gemm->w.data + gw_panels_index(gemm->k, column, depth);
}

/* A strip that ends in its first panel reads that one twice. */
static int64_t panel_distance(const gw_gemm_problem *gemm, int64_t column)
{
    return column + GW_PANEL_WIDTH < gemm->n ? gemm->k * GW_PANEL_WIDTH : 0;
}

typedef struct strip_corner {
    int64_t column, depth;
} strip_corner;

static strip_corner next_strip(const gw_gemm_problem *gemm, const strip_group *group, strip_corner at)
{
    if (at.column + TILE_COLUMNS < group->end_column)
        return (strip_corner){at.column + TILE_COLUMNS, at.depth};
    if (at.depth + GW_DEPTH_BLOCK < gemm->k)
        return (strip_corner){group->column, at.depth + GW_DEPTH_BLOCK};
    return (strip_corner){group->next_column, 0};
}

/* Paces the fetching of the next strip so that `tiles` tiles do it between them. */
static tile_product product_on_panels(const gw_gemm_problem *gemm, strip_corner at, strip_corner next, int64_t tiles)
{
    int64_t count = gw_ceil_div(GW_QUAD, tiles), quad_bytes = sizeof(float[GW_QUAD][GW_PANEL_WIDTH]);
    return (tile_product){.b = weights_at(gemm, at.column, at.depth),
                          .b_panel = panel_distance(gemm, at.column),
                          .ahead = {(const char *)weights_at(gemm, next.column, next.depth),
                                    panel_distance(gemm, next.column) * (int64_t)sizeof(float),
                                    gw_ceil_div(quad_bytes, tiles * count), count}};
}

static tile_product product_on_rows(const gw_gemm_problem *gemm, strip_corner at, strip_corner next, float *panels)
{
    const int64_t elements_ahead = (next.column - at.column) * gemm->w.stride + next.depth - at.depth;
    widen_strip(panels, gemm, at.column, at.depth, elements_ahead * gw_dtype_size(gemm->w.dtype));
    return (tile_product){.b = panels, .b_panel = STRIP_PANEL_FLOATS, .ahead.at = gemm->w.data};
}

static void multiply_strip(const gemm_pass *pass, const strip_group *group, strip_corner at, float *scratch)
{
    const gw_gemm_problem *gemm = pass->gemm;
    const int64_t column = at.column, depth = at.depth;
    const int64_t fetching_tiles = gw_min(gw_ceil_div(group->rows, TILE_ROWS), FETCHING_TILES);
    const strip_corner next = next_strip(gemm, group, at);
    float *sums = scratch + (column - group->column) * group->rows;
    tile_product product = gemm->w_layout == GW_WEIGHT_PANELS
                               ? product_on_panels(gemm, at, next, fetching_tiles)
                               : product_on_rows(gemm, at, next, scratch + gw_gemm_partial_floats(gemm));
    product.depth = gw_min(GW_DEPTH_BLOCK, gemm->k - depth);
    product.accumulate = depth > 0;
    bool last = depth + product.depth == gemm->k;
    for (int64_t i = 0; i < group->rows; i += TILE_ROWS) {
        int64_t row = pass->first_row + group->row + i;
        product.rows = gw_min(TILE_ROWS, group->rows - i);
        product.a = pass->packed + (group->row + i) * pass->packed_depth + depth * TILE_ROWS;
        product.c = sums + i * TILE_COLUMNS;
        if (i == fetching_tiles * TILE_ROWS)
            product.ahead.count = 0;
        if (last) {
            fetch_edges(gemm->y, row, product.rows, column);
            fetch_edges(gemm->residual, row, product.rows, column);
        }
        multiply_packed(&product);
        product.ahead.at += product.depth / GW_QUAD * product.ahead.count * product.ahead.step;
        if (last)
            finish_rows(pass, product.c, group->row + i, product.rows, column);
    }
}

static void multiply_group(const gemm_pass *pass, const strip_group *group, float *scratch)
{
    for (int64_t depth = 0; depth < pass->gemm->k; depth += GW_DEPTH_BLOCK)
        for (int64_t column = group->column; column < group->end_column; column += TILE_COLUMNS)
            multiply_strip(pass, group, (strip_corner){column, depth}, scratch);
}

/* So few rows are one block. */
static void dot_group(const gemm_pass *pass, const strip_group *group, float *sums)
{
    for (int64_t column = group->column; column < group->end_column; column += TILE_COLUMNS) {
        dot_strip(&(dot_products){pass->gemm, pass->packed, pass->rows, column, sums});
        for (int64_t row = 0; row < pass->rows; row += TILE_ROWS)
            finish_rows(pass, sums + row * TILE_COLUMNS, row, gw_min(TILE_ROWS, pass->rows - row), column);
    }
}

/* Tasks come in rounds of one a thread, and each round takes half of the strips that are left. */
static int64_t strips_per_task(const gemm_pass *pass, int64_t strips_taken)
{
    return gw_ceil_div(pass->strips - strips_taken, 2 * pass->threads);
}

static void multiply_task(void *context, int64_t task, int thread)
{
    const gemm_pass *pass = context;
    int64_t strip = 0;
    for (; task >= pass->threads; task -= pass->threads)
        strip += pass->threads * strips_per_task(pass, strip);
    int64_t length = strips_per_task(pass, strip), end = gw_min(strip + (task + 1) * length, pass->strips);
    for (strip += task * length; strip < end;) {
        int64_t row = strip / pass->strips_across * pass->block_rows, across = strip % pass->strips_across;
        int64_t count = gw_min(gw_min(end - strip, pass->strips_across - across), GROUP_STRIPS);
        strip += count;
        strip_group group = {row, gw_min(pass->block_rows, pass->rows - row), across * TILE_COLUMNS,
                             (across + count) * TILE_COLUMNS, strip % pass->strips_across * TILE_COLUMNS};
        float *scratch = pass->thread_floats + thread * gw_gemm_thread_floats(pass->gemm);
        if (pass->takes_dots)
            dot_group(pass, &group, scratch);
        else
            multiply_group(pass, &group, scratch);
    }
}

/* Equal blocks. Tall ones read the weights least often, but there must be a few strips for every thread. */
static int64_t choose_block_rows(const gemm_pass *pass)
{
    enum { STRIPS_PER_THREAD = 4, FEWEST_ROWS = 32 };
    int64_t for_threads = gw_ceil_div(STRIPS_PER_THREAD * pass->threads, pass->strips_across);
    int64_t blocks = gw_max(gw_ceil_div(pass->rows, GW_ROW_BLOCK), gw_min(for_threads, pass->rows / FEWEST_ROWS));
    return gw_round_up(gw_ceil_div(pass->rows, blocks), TILE_ROWS);
}

static void run_pass(gw_pool *pool, gemm_pass *pass)
{
    pass->block_rows = choose_block_rows(pass);
    pass->strips = gw_ceil_div(pass->rows, pass->block_rows) * pass->strips_across;
    int64_t tasks = 0;
    for (int64_t taken = 0; taken < pass->strips; taken += pass->threads * strips_per_task(pass, taken))
        tasks += gw_min(pass->threads, pass->strips - taken);
    gw_pool_run(pool, gw_ceil_div(pass->rows, pass->rows_per_packing), pack_task, pass);
    gw_pool_run(pool, tasks, multiply_task, pass);
}

static void run_gemm(const gw_stream *stream, const gw_call *call)
{
    const gw_gemm_problem *gemm = &call->problem.gemm;
    const int64_t rows = gw_live_rows(gemm->m, gemm->live_rows);
    const bool takes_dots = gemm->w_layout == GW_WEIGHT_ROWS && rows <= GW_FEW_ROWS;
    float *workspace = call->workspace;
    gemm_pass pass = {.gemm = gemm,
                      .strips_across = gw_ceil_div(gemm->n, TILE_COLUMNS),
                      .threads = gw_pool_threads(stream->pool),
                      .packed_depth = gw_round_up(gemm->k, takes_dots ? GW_WIDEST_TILE : GW_QUAD),
                      .rows_per_packing = gw_round_up(gw_ceil_div(PACKED_FLOATS_PER_TASK, gemm->k), TILE_ROWS),
                      .takes_dots = takes_dots,
                      .packed = workspace,
                      .thread_floats = workspace + gw_gemm_shared_floats(gemm),
                      .factors = (gw_row_factors *)(workspace + gw_gemm_packed_floats(gemm))};
    /* Equal passes, since a short last one would read all the weights for a few rows. */
    for (int64_t passes = gw_ceil_div(rows, gw_gemm_pass_rows(gemm)); pass.first_row < rows; passes--) {
        int64_t left = rows - pass.first_row;
        pass.rows = gw_min(gw_round_up(gw_ceil_div(left, passes), TILE_ROWS), left);
        run_pass(stream->pool, &pass);
        pass.first_row += pass.rows;
    }
    if (gemm->y_moments)
        gw_run_items(stream, call, (gw_items){take_moments, rows, gemm->n, 0});
}
