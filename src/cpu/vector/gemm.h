/* y = activation(x w^T + bias) + residual in FP32, on weights in panels.
 *
 * Pack    The threads first copy a pass of x's rows into the order in which tiles read them.
 * Work    A strip is one tile's columns of one block of rows. A task takes a run of strips; early tasks take long runs
 *         and late ones single strips, so that the threads end together even at unequal speeds.
 * Loops   Depth block, then strip, then tile: the weights stay in L1, the rows and partial sums in L2.
 * Fetch   The tiles of a strip share out the fetching of the next one's weights, so memory is never idle or waited for.
 * Order   Each depth block is summed from zero and then added, whatever the rows, threads or instruction set. */
#pragma once

#include "cpu/kernels.h"
#include "cpu/vector/functions.h"
#include "cpu/vector/tile.h"

enum { GROUP_STRIPS = GW_COLUMN_BLOCK / TILE_COLUMNS, FETCHING_TILES = 8, PACKED_FLOATS_PER_TASK = 8192 };

typedef struct gemm_pass {
    const gw_gemm_problem *gemm;
    int64_t first_row, rows;
    int64_t block_rows, strips_across, strips;
    int64_t threads;
    int64_t packed_depth, rows_per_packing;
    float *packed, *partial_sums;
} gemm_pass;

/* Neighbouring strips that go through the depth together. Rows count from the start of the pass. */
typedef struct strip_group {
    int64_t row, rows;
    int64_t column, end_column;
    int64_t next_column; /* where this thread is likely to go on */
} strip_group;

static void pack_task(void *context, int64_t task, int thread)
{
    (void)thread;
    const gemm_pass *pass = context;
    int64_t first = task * pass->rows_per_packing, end = gw_min(first + pass->rows_per_packing, pass->rows);
    for (int64_t row = first; row < end; row += TILE_ROWS)
        pack_rows(pass->packed + row * pass->packed_depth, gw_matrix_at(pass->gemm->x, pass->first_row + row, 0),
                  pass->gemm->x.stride, gw_min(TILE_ROWS, end - row), pass->gemm->k);
}

static float *floats_at(gw_matrix matrix, int64_t row, int64_t column)
{
    return (float *)matrix.data + row * matrix.stride + column;
}

static void fetch_edges(gw_matrix matrix, int64_t row, int64_t rows, int64_t column)
{
    for (int64_t i = 0; matrix.data && i < rows; i++)
        for (int64_t panel = 0; panel < TILE_PANELS; panel++)
            __builtin_prefetch(floats_at(matrix, row + i, column + panel * GW_PANEL_WIDTH), 0, 2);
}

static void finish_tile(const gw_gemm_problem *gemm, const float *sums, int64_t row, int64_t rows, int64_t first_column)
{
    const gw_matrix y = gemm->y, residual = gemm->residual;
    const gw_activation activation = gemm->activation;
    int64_t end_column = gw_min(first_column + TILE_COLUMNS, gemm->n);
    for (int64_t column = first_column; column < end_column; column += LANES, sums += LANES) {
        int64_t count = end_column - column;
        vec bias = gemm->bias ? vec_load_first(gemm->bias + column, count) : vec_splat(0);
        for (int64_t i = 0; i < rows; i++) {
            vec value = vec_activate(activation, vec_load(sums + i * TILE_COLUMNS) + bias);
            if (residual.data)
                value += vec_load_first(floats_at(residual, row + i, column), count);
            vec_store_first(floats_at(y, row + i, column), value, count);
        }
    }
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

/* The weights after those at (column, depth), paced so that `tiles` tiles fetch them between them. */
static lookahead next_weights(const gw_gemm_problem *gemm, const strip_group *group, int64_t column, int64_t depth,
                              int64_t tiles)
{
    column += TILE_COLUMNS;
    if (column >= group->end_column) {
        depth += GW_DEPTH_BLOCK;
        column = depth < gemm->k ? group->column : group->next_column;
        depth = depth < gemm->k ? depth : 0;
    }
    int64_t count = gw_ceil_div(GW_QUAD, tiles), quad_bytes = sizeof(float[GW_QUAD][GW_PANEL_WIDTH]);
    return (lookahead){(const char *)weights_at(gemm, column, depth),
                       panel_distance(gemm, column) * (int64_t)sizeof(float), gw_ceil_div(quad_bytes, tiles * count),
                       count};
}

static void multiply_strip(const gemm_pass *pass, const strip_group *group, int64_t column, int64_t depth, float *sums)
{
    const gw_gemm_problem *gemm = pass->gemm;
    int64_t fetching_tiles = gw_min(gw_ceil_div(group->rows, TILE_ROWS), FETCHING_TILES);
    tile_product product = {.depth = gw_min(GW_DEPTH_BLOCK, gemm->k - depth),
                            .b = weights_at(gemm, column, depth),
                            .b_panel = panel_distance(gemm, column),
                            .accumulate = depth > 0,
                            .ahead = next_weights(gemm, group, column, depth, fetching_tiles)};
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
            finish_tile(gemm, product.c, row, product.rows, column);
    }
}

static void multiply_group(const gemm_pass *pass, const strip_group *group, float *sums)
{
    for (int64_t depth = 0; depth < pass->gemm->k; depth += GW_DEPTH_BLOCK)
        for (int64_t column = group->column; column < group->end_column; column += TILE_COLUMNS)
            multiply_strip(pass, group, column, depth, sums + (column - group->column) * group->rows);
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
        multiply_group(pass, &group, pass->partial_sums + thread * gw_gemm_partial_floats(pass->gemm));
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
    gemm_pass pass = {.gemm = gemm,
                      .strips_across = gw_ceil_div(gemm->n, TILE_COLUMNS),
                      .threads = gw_pool_threads(stream->pool),
                      .packed_depth = gw_round_up(gemm->k, GW_QUAD),
                      .rows_per_packing = gw_round_up(gw_ceil_div(PACKED_FLOATS_PER_TASK, gemm->k), TILE_ROWS),
                      .packed = call->workspace,
                      .partial_sums = (float *)call->workspace + gw_gemm_packed_floats(gemm)};
    int64_t rows = gw_live_rows(gemm->m, gemm->live_rows);
    /* Equal passes, since a short last one would read all the weights for a few rows. */
    for (int64_t passes = gw_ceil_div(rows, gw_gemm_pass_rows(gemm)); pass.first_row < rows; passes--) {
        int64_t left = rows - pass.first_row;
        pass.rows = gw_min(gw_round_up(gw_ceil_div(left, passes), TILE_ROWS), left);
        run_pass(stream->pool, &pass);
        pass.first_row += pass.rows;
    }
}
