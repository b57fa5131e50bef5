#include "harness.h"
#include "reference.h"

#include <math.h>

typedef struct norm_case {
    int64_t rows, width;
    gw_norm_kind kind;
    float epsilon;
    gw_spread spread;
    int live;
    gw_placement placement;
} norm_case;

static const norm_case cases[] = {
    {1, 1, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 0, GW_PACKED},
    {3, 8, GW_LAYER_NORM, 0.1f, {0, 1, true}, 0, GW_PACKED},
    {9, 384, GW_LAYER_NORM, 1e-12f, {0, 1, true}, 0, GW_GAPS},
    {130, 768, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 67, GW_PACKED},
    {5, 1024, GW_LAYER_NORM, 1e-5f, {0, 1, true}, GW_NO_LIVE_ROWS, GW_PACKED},
    {7, 33, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 0, GW_PACKED},
    {6, 256, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 5, GW_UNALIGNED},
    {4, 1032, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 0, GW_PACKED},
    {3, 9001, GW_LAYER_NORM, 1e-5f, {0, 1, true}, 0, GW_PACKED},
    {8, 64, GW_LAYER_NORM, 1e-5f, {100, 2, false}, 0, GW_PACKED},  /* a mean far above the deviation */
    {8, 768, GW_LAYER_NORM, 1e-5f, {0, 2e4f, true}, 0, GW_PACKED}, /* squares that overflow fp16 */
    {2, 128, GW_LAYER_NORM, 1e-5f, {0, 0, false}, 0, GW_PACKED},
    {1, 1, GW_UNIT_LENGTH, 1e-12f, {0, 1, true}, 0, GW_PACKED},
    {33, 384, GW_UNIT_LENGTH, 1e-12f, {0, 1, true}, 31, GW_PACKED},
    {5, 2051, GW_UNIT_LENGTH, 1e-12f, {0, 1, true}, 0, GW_UNALIGNED},
    {16, 48, GW_UNIT_LENGTH, 4, {0, 1, true}, 0, GW_GAPS}, /* lengths on both sides of epsilon */
    {2, 64, GW_UNIT_LENGTH, 1e-12f, {0, 0, false}, 0, GW_PACKED},
    {9, 512, GW_RMS_NORM, 1e-6f, {1, 1, true}, 7, GW_PACKED},
    {3, 9001, GW_RMS_NORM, 0.1f, {0, 1, true}, 0, GW_UNALIGNED},
};

/* Every pair of types for x and y. */
enum { VARIANTS = GW_CASE_TYPES * GW_CASE_TYPES };

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_norm_problem *norm = &trial->forms[0].norm;
    const float *x = gw_host_values(trial, norm->x.data) + row * norm->width;
    double squares = 0;
    for (int64_t i = 0; i < norm->width; i++) {
        out[i] = gw_exactly(x[i]);
        squares += out[i].value * out[i].value;
    }
    if (norm->kind != GW_UNIT_LENGTH) {
        gw_expect_layer_norm(trial, norm->norm, out, norm->width);
        return;
    }
    squares = fmax(squares, (double)norm->norm.epsilon * norm->norm.epsilon);
    gw_bounded scale =
        gw_expect_inverse_root((gw_bounded){squares, (double)(norm->width + 2) * GW_FP32_STEP / 2 * squares});
    for (int64_t i = 0; i < norm->width; i++)
        out[i] = gw_expect_product(out[i], scale);
}

static bool build_case(gw_trial *trial, int number)
{
    const norm_case *spec = &cases[number / VARIANTS];
    gw_norm_problem *norm = &trial->forms[0].norm;
    *norm =
        (gw_norm_problem){.rows = spec->rows, .width = spec->width, .kind = spec->kind, .norm.epsilon = spec->epsilon};
    int64_t live = gw_input_live_rows(trial, spec->rows, spec->live, &norm->live_rows);
    gw_trial_note_placement(trial, spec->placement);

    gw_shape shape = {spec->rows, spec->width, gw_case_type(number), spec->placement};
    norm->x = gw_random_input(trial, shape, live, spec->spread);
    shape.dtype = gw_case_type(number / GW_CASE_TYPES);
    norm->y = gw_result(trial, shape, live, reference);
    if (spec->kind != GW_UNIT_LENGTH)
        norm->norm = gw_random_layer_norm(trial, spec->width, spec->epsilon);
    if (spec->kind == GW_RMS_NORM)
        norm->norm.shift = NULL;
    return true;
}

const gw_suite gw_norm_suite = {.op = &gw_norm_op, .cases = GW_COUNT(cases) * VARIANTS, .build_case = build_case};
