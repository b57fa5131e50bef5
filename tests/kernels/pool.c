#include "harness.h"
#include "ops/rows.h"
#include "reference.h"

#include <math.h>

enum { SPARE_ROWS = 3 };

typedef struct pool_case {
    int64_t width;
    int sequences;
    int lengths[8]; /* repeated as needed */
    int skip;
    int first_mode, mode_count; /* the modes follow each other, and wrap around */
    gw_placement placement;
} pool_case;

static const pool_case cases[] = {
    {1, 1, {1}, 0, GW_POOL_FIRST, GW_POOLINGS, GW_PACKED},
    {384, 5, {7, 1, 0, 33, 130}, 0, GW_POOL_MEAN, 1, GW_PACKED},
    {768, 3, {512, 9, 64}, 0, GW_POOL_FIRST, 1, GW_PACKED},
    {768, 4, {700, 2, 0, 31}, 0, GW_POOL_MAX, GW_POOLINGS, GW_GAPS},
    {200, 7, {2, 3, 4, 0, 5, 65, 1}, 3, GW_POOL_LAST, GW_POOLINGS, GW_PACKED},
    {35, 3, {12, 1, 40}, 1, GW_POOL_MEAN, GW_POOLINGS, GW_PACKED},
    {64, 2, {12, 40}, 0, GW_POOL_MAX, 2, GW_UNALIGNED},
    {2051, 2, {5, 17}, 0, GW_POOL_WEIGHTED_MEAN, 3, GW_PACKED},
    {8, 70000, {1, 0, 2, 1, 0, 0, 3, 1}, 0, GW_POOL_MEAN, 1, GW_PACKED}, /* more than a grid's second dimension */
};

/* The tokens from `first` to `end` - 1 of one column of a sequence. */
static gw_bounded summarise(gw_pooling mode, const float *column, int64_t stride, int64_t first, int64_t end)
{
    if (first >= end)
        return gw_exactly(0);
    if (mode == GW_POOL_FIRST || mode == GW_POOL_LAST)
        return gw_exactly(column[(mode == GW_POOL_FIRST ? first : end - 1) * stride]);

    double largest = -INFINITY, sum = 0, magnitudes = 0, weights = 0;
    for (int64_t token = first; token < end; token++) {
        double value = column[token * stride], weight = mode == GW_POOL_WEIGHTED_MEAN ? (double)(token + 1) : 1;
        largest = fmax(largest, value);
        sum += weight * value;
        magnitudes += weight * fabs(value);
        weights += weight;
    }
    if (mode == GW_POOL_MAX)
        return gw_exactly(largest);
    double divisor = mode == GW_POOL_MEAN_SQRT_LENGTH ? sqrt(weights) : weights;
    return (gw_bounded){sum / divisor, (double)(end - first + 4) * GW_FP32_STEP * magnitudes / divisor};
}

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_pool_problem *pool = &trial->forms[0].pool;
    const int32_t *offsets = gw_host_integers(trial, pool->offsets), *skip = gw_host_integers(trial, pool->skip);
    const float *x = gw_host_values(trial, pool->x.data) + offsets[row] * pool->width;
    for (int64_t mode = 0; mode < pool->mode_count; mode++)
        for (int64_t i = 0; i < pool->width; i++)
            out[mode * pool->width + i] =
                summarise(pool->modes[mode], x + i, pool->width, skip ? *skip : 0, offsets[row + 1] - offsets[row]);
}

static bool build_case(gw_trial *trial, int number)
{
    const pool_case *spec = &cases[number / GW_CASE_TYPES];
    int32_t *offsets = gw_trial_alloc(trial, spec->sequences + 1, sizeof *offsets);
    for (int b = 0; b < spec->sequences; b++)
        offsets[b + 1] = offsets[b] + spec->lengths[b % GW_COUNT(spec->lengths)];

    gw_pool_problem *pool = &trial->forms[0].pool;
    *pool = (gw_pool_problem){.sequences = spec->sequences, .width = spec->width, .mode_count = spec->mode_count};
    for (int i = 0; i < spec->mode_count; i++)
        pool->modes[i] = (gw_pooling)((spec->first_mode + i) % GW_POOLINGS);
    pool->offsets = gw_input_integers(trial, spec->sequences + 1, offsets);
    if (spec->skip) {
        pool->skip = gw_input_integers(trial, 1, &spec->skip);
        gw_text_append(trial->notes, sizeof trial->notes, ", skip %d", spec->skip);
    }
    gw_trial_note_placement(trial, spec->placement);

    /* Mostly negative, so that a maximum which starts from zero shows. */
    int64_t tokens = offsets[spec->sequences];
    gw_shape shape = {tokens + SPARE_ROWS, spec->width, gw_case_type(number), spec->placement};
    pool->x = gw_random_input(trial, shape, tokens, (gw_spread){.centre = -0.9f, .radius = 1});
    gw_shape result = {spec->sequences, spec->mode_count * spec->width, GW_F32, spec->placement};
    pool->y = gw_result(trial, result, spec->sequences, reference);
    return true;
}

const gw_suite gw_pool_suite = {.op = &gw_pool_op, .cases = GW_COUNT(cases) * GW_CASE_TYPES, .build_case = build_case};
