#include "reference.h"

#include <math.h>

double gw_unit_roundoff(gw_dtype dtype)
{
    return dtype == GW_BF16 ? 0x1p-8 : dtype == GW_F16 ? 0x1p-11 : 0x1p-24;
}

/* With FP32's range of exponents, a kernel may flush such numbers to zero. */
double gw_underflow(gw_dtype dtype)
{
    return dtype == GW_F16 ? 0x1p-25 : 0x1p-126;
}

typedef struct product_sums {
    double sum, magnitudes, squares;
} product_sums;

static product_sums sums_of_products(const float *a, const float *b, int64_t count)
{
    product_sums of = {0};
    for (int64_t i = 0; i < count; i++) {
        double product = (double)a[i] * b[i];
        of.sum += product;
        of.magnitudes += fabs(product);
        of.squares += product * product;
    }
    return of;
}

/* Each addition loses at most a step of the sum so far. With random signs, Hoeffding's inequality keeps such a sum
 * within 6 times the root of the products' squares, but for a chance of 3e-8; the sum of their magnitudes would be a
 * bound too loose to tell FP32 from TF32. 16 more steps cover products that are assembled from three TF32 ones. */
static double fp32_error(product_sums of, int64_t count)
{
    return (double)(count + 16) * GW_FP32_STEP * 6 * sqrt(of.squares);
}

gw_bounded gw_expect_dot(const float *a, const float *b, int64_t count)
{
    product_sums of = sums_of_products(a, b, count);
    return (gw_bounded){of.sum, fp32_error(of, count)};
}

/* Hopper adds 32 e4m3 products to a sum at a time. It cuts each of them, and the result, toward zero, 13 bits below
 * the leading bit of the largest. */
static const double short_step = 0x1p-13;

/* The cuts of the results may all point one way. Those of the products have random signs, and so grow as a root. */
gw_bounded gw_expect_short_dot(const float *a, const float *b, int64_t count, int64_t span)
{
    product_sums of = sums_of_products(a, b, count);
    double cuts = (double)gw_ceil_div(gw_min(span, count), 32) + sqrt((double)gw_min(span, count));
    return (gw_bounded){of.sum, fp32_error(of, count) + cuts * short_step * 6 * sqrt(of.squares)};
}

gw_bounded gw_expect_any_dot(const float *a, const float *b, int64_t count, int64_t span)
{
    product_sums of = sums_of_products(a, b, count);
    double cuts = 34 * (double)gw_ceil_div(gw_min(span, count), 32);
    return (gw_bounded){of.sum, (cuts * short_step + (double)count * GW_FP32_STEP) * of.magnitudes};
}

/* The step is of the terms and not of their sum, so that a kernel may add a longer chain in any order. */
gw_bounded gw_expect_sum(gw_bounded a, gw_bounded b)
{
    return (gw_bounded){a.value + b.value, a.error + b.error + GW_FP32_STEP * (fabs(a.value) + fabs(b.value))};
}

gw_bounded gw_expect_product(gw_bounded a, gw_bounded b)
{
    double value = a.value * b.value;
    double carried = fabs(a.value) * b.error + fabs(b.value) * a.error + a.error * b.error;
    return (gw_bounded){value, carried + GW_FP32_STEP * fabs(value)};
}

static double activate(gw_activation activation, double x)
{
    switch (activation) {
    case GW_GELU:
        return x * erfc(-x * M_SQRT1_2) / 2;
    case GW_GELU_TANH:
        return x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x))) / 2;
    case GW_RELU:
        return fmax(x, 0);
    case GW_SILU:
        return x / (1 + exp(-x));
    case GW_TANH:
        return tanh(x);
    case GW_SIGMOID:
        return 1 / (1 + exp(-x));
    case GW_IDENTITY:
        break;
    }
    return x;
}

/* No activation is steeper than GELU's 1.13. Each smooth one is a gate from -1 to 1, alone or times x. A kernel may
 * approximate the gate to 8 steps, or to the precision of the type that the result is stored in. */
gw_bounded gw_expect_activation(gw_activation activation, gw_bounded x, gw_dtype result_type)
{
    double value = activate(activation, x.value);
    if (activation == GW_IDENTITY || activation == GW_RELU)
        return (gw_bounded){value, x.error};
    double gate_error = fmax(8 * GW_FP32_STEP, gw_unit_roundoff(result_type));
    double factor = activation == GW_TANH || activation == GW_SIGMOID ? 1 : fabs(x.value);
    return (gw_bounded){value, 1.13 * x.error + gate_error * factor};
}

/* Adding in any order loses at most half a step of the terms' magnitudes for each term. */
static gw_bounded mean_of(const gw_bounded *row, int64_t width)
{
    double sum = 0, error = 0;
    for (int64_t i = 0; i < width; i++) {
        sum += row[i].value;
        error += row[i].error + (double)(width + 2) * GW_FP32_STEP / 2 * fabs(row[i].value);
    }
    return (gw_bounded){sum / (double)width, error / (double)width};
}

/* The bound is that of a variance taken about the mean, which a large mean does not spoil. An error in the mean adds
 * only its square to such a variance. */
void gw_expect_layer_norm(const gw_trial *trial, gw_norm_constants norm, gw_bounded *row, int64_t width)
{
    const float *gain = gw_host_values(trial, norm.gain), *shift = gw_host_values(trial, norm.shift);
    gw_bounded mean = shift ? mean_of(row, width) : gw_exactly(0);
    double variance = norm.epsilon, variance_error = mean.error * mean.error;
    for (int64_t i = 0; i < width; i++) {
        double deviation = row[i].value - mean.value;
        variance += deviation * deviation / (double)width;
        variance_error += (2 * fabs(deviation) + row[i].error) * row[i].error / (double)width;
    }
    variance_error += (double)(width + 4) * GW_FP32_STEP / 2 * variance;
    gw_bounded scale = gw_expect_inverse_root((gw_bounded){variance, variance_error});

    for (int64_t i = 0; i < width; i++) {
        gw_bounded deviation = gw_expect_sum(row[i], (gw_bounded){-mean.value, mean.error});
        gw_bounded scaled = gw_expect_product(gw_expect_product(deviation, scale), gw_exactly(gain[i]));
        row[i] = gw_expect_sum(scaled, gw_exactly(shift ? shift[i] : 0));
    }
}

/* A GPU's reciprocal square root is good to 2 steps. */
gw_bounded gw_expect_inverse_root(gw_bounded x)
{
    double value = 1 / sqrt(x.value);
    return (gw_bounded){value, 1 / sqrt(x.value - x.error) - value + 2 * GW_FP32_STEP * value};
}

gw_norm_constants gw_random_layer_norm(gw_trial *trial, int64_t width, float epsilon)
{
    gw_norm_constants norm = {.epsilon = epsilon};
    norm.gain = gw_random_vector(trial, width, (gw_spread){.centre = 1, .radius = 0.5f});
    norm.shift = gw_random_vector(trial, width, (gw_spread){.radius = 1});
    return norm;
}

/* An error of e in every logit moves a weight by at most a factor exp(2 e). Weights may be rounded for their product
 * with the values, in the numerator and the denominator alike, and both sums lose a step a key. */
void gw_expect_attention(gw_query query, gw_attended *keys, int64_t count, gw_bounded *out)
{
    double largest = -INFINITY, logit_error = 0;
    for (gw_attended *key = keys; key < keys + count; key++) {
        gw_bounded logit =
            gw_expect_product(gw_expect_dot(query.values, key->key, query.size), gw_exactly(query.scale));
        if (key->score != 0)
            logit = gw_expect_sum(logit, gw_exactly(key->score));
        key->score = logit.value;
        largest = fmax(largest, logit.value);
        /* Changing the base, subtracting the maximum and the exponential itself. */
        logit_error = fmax(logit_error, logit.error + 4 * GW_FP32_STEP * (fabs(logit.value) + 1));
    }
    double relative = expm1(2 * logit_error) + 2 * gw_unit_roundoff(query.weight_type);
    relative += (double)(2 * count + 16) * GW_FP32_STEP;

    double total = 0;
    for (int64_t i = 0; i < query.size; i++)
        out[i] = gw_exactly(0);
    for (const gw_attended *key = keys; key < keys + count; key++) {
        double weight = exp(key->score - largest), weight_error = relative * weight + gw_underflow(query.weight_type);
        total += weight;
        for (int64_t i = 0; i < query.size; i++) {
            out[i].value += weight * key->value[i];
            out[i].error += weight_error * fabsf(key->value[i]);
        }
    }
    for (int64_t i = 0; i < query.size; i++)
        out[i] = (gw_bounded){out[i].value / total, out[i].error / total};
}

gw_relative_bias gw_random_bias(gw_trial *trial, int64_t heads, int32_t reach)
{
    if (reach == 0)
        return (gw_relative_bias){0};
    return (gw_relative_bias){gw_random_vector(trial, heads * (2 * reach + 1), (gw_spread){.radius = 3}), reach};
}

double gw_expect_bias(const gw_trial *trial, gw_relative_bias bias, int64_t head, int64_t distance)
{
    if (!bias.values)
        return 0;
    const float *at_zero = gw_host_values(trial, bias.values) + head * (2 * bias.reach + 1) + bias.reach;
    return at_zero[distance < -bias.reach ? -bias.reach : distance > bias.reach ? bias.reach : distance];
}
