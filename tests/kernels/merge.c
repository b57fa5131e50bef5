#include "harness.h"
#include "reference.h"

#include <math.h>

typedef struct merge_case {
    int sequences, rows, heads, value_size, parts;
    gw_placement placement;
} merge_case;

static const merge_case cases[] = {
    {1, 1, 1, 64, 1, GW_PACKED}, {2, 33, 3, 64, 2, GW_PACKED},    {1, 70, 2, 128, GW_MAX_MERGED_PARTS, GW_GAPS},
    {3, 9, 5, 4, 3, GW_PACKED},  {2, 17, 2, 40, 2, GW_UNALIGNED}, {1, 5, 2, 600, 4, GW_PACKED},
};

/* An output's row is one head of one token. Every lse is [sequences, heads, rows]. */
static int64_t lse_offset(const gw_merge_problem *merge, int64_t row)
{
    const int64_t token = row / merge->heads;
    return (token / merge->rows * merge->heads + row % merge->heads) * merge->rows + token % merge->rows;
}

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_merge_problem *merge = &trial->forms[0].merge;
    double total = 0;
    for (int i = 0; i < merge->part_count; i++) {
        const double lse = gw_host_values(trial, merge->parts[i].lse.data)[lse_offset(merge, row)];
        const float *values = gw_host_values(trial, merge->parts[i].out.data) + row * merge->value_size;
        const double weight = isinf(lse) ? 0 : exp(lse);
        total += weight;
        for (int64_t channel = 0; channel < merge->value_size && weight > 0; channel++) {
            out[channel].value += weight * values[channel];
            out[channel].error += weight * fabsf(values[channel]) * 32 * GW_FP32_STEP;
        }
    }
    for (int64_t channel = 0; channel < merge->value_size && total > 0; channel++)
        out[channel] = (gw_bounded){out[channel].value / total, out[channel].error / total};
    trial->statistics[0].expected[lse_offset(merge, row)] = (gw_bounded){log(total), 256 * GW_FP32_STEP};
}

static gw_attention_part part_of(const gw_merge_problem *merge, gw_matrix out, void *lse)
{
    const int64_t token_stride = merge->heads * out.stride;
    return (gw_attention_part){{out.data, token_stride, out.stride, merge->rows * token_stride},
                               {lse, 1, merge->rows, merge->heads * merge->rows},
                               out.dtype};
}

/* The exponential of these lses overflows FP32. A third saw no key, and their values are NaN. */
static gw_attention_part random_part(gw_trial *trial, gw_shape shape)
{
    const gw_merge_problem *merge = &trial->forms[0].merge;
    const gw_shape lse_shape = {1, shape.rows, GW_F32, GW_PACKED};
    float *lses = gw_random_values(trial, lse_shape, 1, (gw_spread){.centre = 100, .radius = 4});
    float *values = gw_random_values(trial, shape, shape.rows, (gw_spread){.radius = 2});
    for (int64_t row = 0; row < shape.rows; row++) {
        if (gw_random_below(trial, 3) == 0) {
            lses[lse_offset(merge, row)] = gw_random_below(trial, 2) ? INFINITY : -INFINITY;
            values[row * shape.width] = NAN;
        }
    }
    const gw_matrix out = gw_input(trial, shape, values);
    return part_of(merge, out, gw_input(trial, lse_shape, lses).data);
}

static bool build_case(gw_trial *trial, int number)
{
    const merge_case *spec = &cases[number / GW_CASE_TYPES];
    gw_merge_problem *merge = &trial->forms[0].merge;
    *merge = (gw_merge_problem){.sequences = spec->sequences,
                                .rows = spec->rows,
                                .heads = spec->heads,
                                .value_size = spec->value_size,
                                .part_count = spec->parts};
    gw_shape shape = {(int64_t)spec->sequences * spec->rows * spec->heads, spec->value_size, GW_F32, spec->placement};
    for (int i = 0; i < spec->parts; i++) {
        shape.dtype = gw_case_type(number + i);
        merge->parts[i] = random_part(trial, shape);
    }
    shape.dtype = gw_case_type(number);
    const gw_matrix out = gw_result(trial, shape, shape.rows, reference);
    merge->merged = part_of(merge, out, gw_statistic_buffer(trial, shape.rows)->matrix.data);
    gw_trial_note_placement(trial, spec->placement);
    return true;
}

const gw_suite gw_merge_suite = {
    .op = &gw_merge_op, .cases = GW_COUNT(cases) * GW_CASE_TYPES, .build_case = build_case};
