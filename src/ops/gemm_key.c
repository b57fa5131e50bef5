#include "ops/gemm_key.h"

#include <string.h>

enum { ROW_ALIGNMENT = 16 };

int gw_compare_keys(const gw_gemm_key *a, const gw_gemm_key *b)
{
    /* Ratios are settled, so equal ones have equal bytes. */
    return memcmp((const char *)a, (const char *)b, sizeof *a);
}

int64_t gw_row_capacity(int64_t rows)
{
    static const struct {
        int64_t limit, step;
    } ranges[] = {{16, 8}, {64, 16}, {256, 32}, {4096, 64}};
    enum { STEPS_AN_OCTAVE = 16 };

    for (size_t i = 0; i < GW_COUNT(ranges); i++)
        if (rows <= ranges[i].limit)
            return gw_round_up(rows, ranges[i].step);
    int64_t octave = 4096;
    while (2 * octave < rows)
        octave *= 2;
    return gw_round_up(rows, octave / STEPS_AN_OCTAVE);
}

int32_t gw_gemm_bucket(int64_t m)
{
    return (int32_t)(m <= 2 ? m : m <= 4 ? 4 : gw_min(gw_row_capacity(m), INT32_MAX));
}

static bool is_unaligned(gw_matrix matrix)
{
    return ((uintptr_t)matrix.data | (uintptr_t)(matrix.stride * gw_dtype_size(matrix.dtype))) % ROW_ALIGNMENT != 0;
}

int32_t gw_gemm_unaligned(const gw_gemm_problem *gemm)
{
    return (is_unaligned(gemm->x) ? GW_X_UNALIGNED : 0) | (is_unaligned(gemm->y) ? GW_Y_UNALIGNED : 0) |
           (gemm->w_layout == GW_WEIGHT_ROWS && is_unaligned(gemm->w) ? GW_W_UNALIGNED : 0) |
           (gemm->residual.data && is_unaligned(gemm->residual) ? GW_RESIDUAL_UNALIGNED : 0);
}

static gw_scaling scaling_of(gw_scales scales)
{
    return !scales.values ? GW_SCALE_NONE : scales.each_row ? GW_SCALE_ROW : GW_SCALE_TENSOR;
}

gw_gemm_key gw_gemm_key_of(const gw_gemm_problem *gemm)
{
    return (gw_gemm_key){.m = gw_gemm_bucket(gemm->m),
                         .n = (int32_t)gemm->n,
                         .k = (int32_t)gemm->k,
                         .x_dtype = (int32_t)gemm->x.dtype,
                         .w_dtype = (int32_t)gemm->w.dtype,
                         .y_dtype = (int32_t)gemm->y.dtype,
                         .w_layout = (int32_t)gemm->w_layout,
                         .x_scaling = (int32_t)scaling_of(gemm->x_scale),
                         .w_scaling = (int32_t)scaling_of(gemm->w_scale),
                         .activation = (int32_t)gemm->activation,
                         .bias = gemm->bias != NULL,
                         .residual = gemm->residual.data != NULL,
                         .x_moments = gemm->x_moments.sums != NULL,
                         .residual_moments = gemm->residual_moments.sums != NULL,
                         .y_moments = gemm->y_moments != NULL,
                         .fast_accumulation = gemm->fast_accumulation,
                         .constant_weights = gemm->constant_weights,
                         .unaligned = gw_gemm_unaligned(gemm),
                         .overlap_ratio = gemm->overlap_ratio.is_set ? gemm->overlap_ratio.value : GW_RATIO_AUTO,
                         .prefetch_ratio = gemm->prefetch_ratio.is_set ? gemm->prefetch_ratio.value : GW_RATIO_AUTO};
}

/* Rows read a pointer only for its presence and alignment. */
static float *nowhere_if(bool present)
{
    static _Alignas(256) float nowhere[1];
    return present ? nowhere : NULL;
}

static gw_matrix matrix_of(int64_t width, int32_t dtype, bool unaligned)
{
    const int64_t aligned = gw_round_up(width, ROW_ALIGNMENT / gw_dtype_size((gw_dtype)dtype));
    return (gw_matrix){nowhere_if(true), !unaligned ? aligned : width + (width == aligned), (gw_dtype)dtype};
}

static gw_row_moments moments_of(bool present, int64_t width)
{
    enum { USUAL_TILE = 64 };
    if (!present)
        return (gw_row_moments){0};
    return (gw_row_moments){.sums = nowhere_if(true), .parts = (int32_t)gw_ceil_div(width, USUAL_TILE)};
}

gw_problem gw_gemm_of_key(const gw_gemm_key *key)
{
    const gw_matrix residual = matrix_of(key->n, key->y_dtype, key->unaligned & GW_RESIDUAL_UNALIGNED);
    return (gw_problem){.gemm = {.m = key->m,
                                 .n = key->n,
                                 .k = key->k,
                                 .x = matrix_of(key->k, key->x_dtype, key->unaligned & GW_X_UNALIGNED),
                                 .w = matrix_of(key->k, key->w_dtype, key->unaligned & GW_W_UNALIGNED),
                                 .y = matrix_of(key->n, key->y_dtype, key->unaligned & GW_Y_UNALIGNED),
                                 .w_layout = (gw_weight_layout)key->w_layout,
                                 .constant_weights = key->constant_weights,
                                 .bias = nowhere_if(key->bias),
                                 .activation = (gw_activation)key->activation,
                                 .residual = key->residual ? residual : (gw_matrix){0},
                                 .x_moments = moments_of(key->x_moments, key->k),
                                 .residual_moments = moments_of(key->residual_moments, key->n),
                                 .residual_gain = nowhere_if(key->residual_moments),
                                 .y_moments = nowhere_if(key->y_moments),
                                 .x_scale = {nowhere_if(key->x_scaling), key->x_scaling == GW_SCALE_ROW},
                                 .w_scale = {nowhere_if(key->w_scaling), key->w_scaling == GW_SCALE_ROW},
                                 .fast_accumulation = key->fast_accumulation,
                                 .overlap_ratio = gw_ratio_setting(key->overlap_ratio),
                                 .prefetch_ratio = gw_ratio_setting(key->prefetch_ratio)}};
}

gw_status gw_gemm_key_choose(const gw_gemm_key *key, const gw_device *device, gw_choice *out, gw_error *err)
{
    const gw_problem problem = gw_gemm_of_key(key);
    return gw_op_choose_named(&gw_gemm_op, device, &problem, key->kernel[0] ? key->kernel : NULL, out, err);
}

gw_status gw_settle_ratio(const char *name, float *ratio, gw_error *err)
{
    if (!(*ratio <= 1))
        return GW_FAIL(err, GW_INVALID, "%s is %g, but must be a number of at most 1", name, *ratio);
    if (*ratio <= 0 && *ratio != GW_RATIO_AUTO)
        *ratio = *ratio < 0 ? -1 : 0;
    return GW_OK;
}
