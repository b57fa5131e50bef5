/* Float64 arithmetic with error bounds, shared by the ops' references. It uses nothing of the kernels'. */
#pragma once

#include "trial.h"

/* What one FP32 operation may lose, relative to its result: a whole last place, since tensor cores truncate. */
#define GW_FP32_STEP 0x1p-23

/* What rounding to nearest may lose: relative to a normal number, and in all on one too small to be normal. */
double gw_unit_roundoff(gw_dtype dtype);
double gw_underflow(gw_dtype dtype);

/* For factors of which at least one has random signs. */
gw_bounded gw_expect_dot(const float *a, const float *b, int64_t count);

/* The same for e4m3 factors on tensor cores, whose sum is moved to FP32 after every `span` products. */
gw_bounded gw_expect_short_dot(const float *a, const float *b, int64_t count, int64_t span);
/* Holds for any factors, even of one sign. */
gw_bounded gw_expect_any_dot(const float *a, const float *b, int64_t count, int64_t span);

gw_bounded gw_expect_sum(gw_bounded a, gw_bounded b);
gw_bounded gw_expect_product(gw_bounded a, gw_bounded b);
gw_bounded gw_expect_inverse_root(gw_bounded x);
gw_bounded gw_expect_activation(gw_activation activation, gw_bounded x, gw_dtype result_type);

/* In place. `norm` points to the device; without a shift it is an RMS norm. */
void gw_expect_layer_norm(const gw_trial *trial, gw_norm_constants norm, gw_bounded *row, int64_t width);
gw_norm_constants gw_random_layer_norm(gw_trial *trial, int64_t width, float epsilon);

typedef struct gw_query {
    const float *values;
    int64_t size;
    float scale;
    gw_dtype weight_type; /* to which a kernel may round the softmax's weights */
} gw_query;

typedef struct gw_attended {
    const float *key, *value;
    double score; /* the bias; gw_expect_attention() adds the rest */
} gw_attended;

void gw_expect_attention(gw_query query, gw_attended *keys, int64_t count, gw_bounded *out);

/* A reach of 0 gives an absent bias, which adds 0. */
gw_relative_bias gw_random_bias(gw_trial *trial, int64_t heads, int32_t reach);
double gw_expect_bias(const gw_trial *trial, gw_relative_bias bias, int64_t head, int64_t distance);

static inline gw_bounded gw_exactly(double value)
{
    return (gw_bounded){value, 0};
}
