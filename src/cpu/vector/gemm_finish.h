/* From a GEMM's sums to its results: scales, bias, activation, residual and row moments. */
#pragma once

#include "cpu/scaling.h"
#include "cpu/vector/functions.h"
#include "cpu/vector/stored_rows.h"

static gw_row_factors factors_of_row(const gw_gemm_problem *gemm, int64_t row)
{
    float product = gw_scale_at(gemm->x_scale, row) * (gemm->alpha.is_set ? gemm->alpha.value : 1);
    product *= gw_statistics_of(gemm->x_moments, gemm->m, row, gemm->k).inverse_deviation;
    const gw_row_statistics residual = gw_statistics_of(gemm->residual_moments, gemm->m, row, gemm->n);
    return (gw_row_factors){product, residual.mean, residual.inverse_deviation};
}

static vec scales_of_columns(const gw_gemm_problem *gemm, int64_t column)
{
    const gw_scales scales = gemm->w_scale;
    const float loaded = gemm->w.dtype == GW_E4M3 ? GW_E4M3_HALF_FACTOR : 1;
    if (scales.values && scales.each_row)
        return vec_load_first(scales.values + column, gemm->n - column) * loaded;
    return vec_splat(gw_scale_at(scales, 0) * loaded);
}

/* Up to TILE_ROWS rows of a tile. */
typedef struct finished_tile {
    const float *sums; /* [rows, TILE_COLUMNS] */
    const gw_row_factors *factors;
    int64_t row, rows, column;
} finished_tile;

/* `y` and `residual` are FP32, and begin at the tile's corner. */
static void finish_floats(const gw_gemm_problem *gemm, const finished_tile *tile, gw_matrix y, gw_matrix residual)
{
    const gw_activation activation = gemm->activation;
    const float *gains = gemm->residual_gain;
    for (int64_t at = 0; at < gw_min(TILE_COLUMNS, gemm->n - tile->column); at += LANES) {
        const int64_t column = tile->column + at, count = gemm->n - column;
        const vec scales = scales_of_columns(gemm, column);
        const vec bias = gemm->bias ? vec_load_first(gemm->bias + column, count) : vec_splat(0);
        const vec gain = gains ? vec_load_first(gains + column, count) : vec_splat(1);
        for (int64_t i = 0; i < tile->rows; i++) {
            const gw_row_factors factors = tile->factors[i];
            const vec product = vec_load(tile->sums + i * TILE_COLUMNS + at) * scales;
            vec value = vec_activate(activation, vec_fma(product, vec_splat(factors.product), bias));
            if (residual.data) {
                const vec addend = vec_load_first((const float *)residual.data + i * residual.stride + at, count);
                value += gains ? (addend - factors.residual_mean) * factors.residual_scale * gain : addend;
            }
            vec_store_first((float *)y.data + i * y.stride + at, value, count);
        }
    }
}

static gw_matrix corner_of(gw_matrix matrix, const finished_tile *tile)
{
    return (gw_matrix){matrix.data ? gw_matrix_at(matrix, tile->row, tile->column) : NULL, matrix.stride, matrix.dtype};
}

static void finish_tile(const gw_gemm_problem *gemm, const finished_tile *tile)
{
    const gw_matrix y = corner_of(gemm->y, tile), residual = corner_of(gemm->residual, tile);
    if (y.dtype == GW_F32) {
        finish_floats(gemm, tile, y, residual);
        return;
    }
    float values[TILE_ROWS][TILE_COLUMNS];
    const gw_matrix wide = {values, TILE_COLUMNS, GW_F32};
    const size_t count = (size_t)gw_min(TILE_COLUMNS, gemm->n - tile->column);
    for (int64_t i = 0; residual.data && i < tile->rows; i++)
        gw_widen(values[i], gw_matrix_at(residual, i, 0), residual.dtype, count);
    finish_floats(gemm, tile, wide, residual.data ? wide : residual);
    for (int64_t i = 0; i < tile->rows; i++)
        gw_narrow(gw_matrix_at(y, i, 0), y.dtype, values[i], count);
}

/* In one part, from a finished row of y in FP32. */
static void take_moments(const gw_call *call, int64_t row, float *scratch)
{
    (void)scratch;
    const gw_gemm_problem *gemm = &call->problem.gemm;
    const float *y = gw_matrix_at(gemm->y, row, 0);
    vec sums = vec_splat(0), squares = vec_splat(0);
    for (int64_t column = 0; column < gemm->n; column += LANES) {
        const vec values = vec_load_first(y + column, gemm->n - column);
        sums += values;
        squares = vec_fma(values, values, squares);
    }
    vec_store_totals(gemm->y_moments + 2 * row, sums, squares);
}
