#include "harness.h"
#include "reference.h"

typedef struct elementwise_case {
    int64_t rows, width;
    gw_activation activation;
    bool adds;
    float radius;
    int live;
    gw_placement placement;
    int64_t projected_width;
} elementwise_case;

static const elementwise_case cases[] = {
    {1, 1, GW_IDENTITY, false, 1, 0, GW_PACKED, 0},
    {130, 768, GW_IDENTITY, true, 1, 67, GW_PACKED, 0},
    {9, 384, GW_GELU, false, 6, 0, GW_GAPS, 0},
    {5, 1031, GW_GELU_TANH, true, 6, 0, GW_PACKED, 0},
    {7, 64, GW_RELU, true, 1, 6, GW_UNALIGNED, 0},
    {3, 200, GW_SILU, false, 10, 0, GW_PACKED, 0},
    {33, 8, GW_TANH, false, 5, 0, GW_PACKED, 0},
    {64, 3, GW_SIGMOID, false, 10, 0, GW_PACKED, 0},
    {8, 64, GW_GELU, true, 1, GW_NO_LIVE_ROWS, GW_PACKED, 0},
    {70000, 2, GW_IDENTITY, false, 1, 0, GW_PACKED, 0}, /* more than a grid's second dimension */

    /* Arguments whose exponentials overflow. */
    {2, 64, GW_GELU, false, 1e3f, 0, GW_PACKED, 0},
    {2, 64, GW_GELU_TANH, false, 1e3f, 0, GW_PACKED, 0},
    {2, 64, GW_SILU, false, 1e3f, 0, GW_PACKED, 0},
    {2, 64, GW_TANH, false, 1e3f, 0, GW_PACKED, 0},
    {2, 64, GW_SIGMOID, false, 1e3f, 0, GW_PACKED, 0},

    /* The addend is projected. */
    {1, 1, GW_IDENTITY, true, 1, 0, GW_PACKED, 1},
    {5, 2051, GW_IDENTITY, true, 1, 4, GW_GAPS, 768},
    {3, 1024, GW_IDENTITY, true, 1, 0, GW_UNALIGNED, 1283},

    {9, 1024, GW_GELU_TANH, false, 4, 7, GW_PACKED, 0},
    {4, 301, GW_SILU, true, 4, 0, GW_UNALIGNED, 0},
};

enum { FIRST_GATED_CASE = GW_COUNT(cases) - 2 };

/* Every pair of types for x and y. After those cases come the copies. */
enum { VARIANTS = GW_CASE_TYPES * GW_CASE_TYPES, ARITHMETIC_CASES = GW_COUNT(cases) * VARIANTS };

static const int64_t copy_shapes[][2] = {{1, 4099}, {7, 256}};

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_elementwise_problem *map = &trial->forms[0].elementwise;
    const float *x = gw_host_values(trial, map->x.data), *addend = gw_host_values(trial, map->addend.data);
    x += row * gw_host_width(trial, map->x.data);
    const float *projection = gw_host_values(trial, map->projection);
    const gw_bounded product =
        projection ? gw_expect_dot(addend + row * map->addend_width, projection, map->addend_width) : gw_exactly(0);
    for (int64_t i = 0; i < map->width; i++) {
        out[i] = gw_expect_activation(map->activation, gw_exactly(x[i]), map->y.dtype);
        if (map->gated)
            out[i] = gw_expect_product(out[i], gw_exactly(x[map->width + i]));
        if (addend)
            out[i] = gw_expect_sum(out[i], projection ? product : gw_exactly(addend[row * map->width + i]));
    }
}

/* Integers travel this way, and as floats they are subnormals, NaNs and zeros of either sign. */
static void build_copy(gw_trial *trial, int64_t rows, int64_t width)
{
    static const uint32_t awkward[] = {0, 1, 30521, 0x80000000, 0x7f800001, 0xffffffff};
    uint32_t *words = gw_trial_alloc(trial, rows * width, sizeof *words);
    for (size_t i = 0; i < (size_t)(rows * width); i++)
        words[i] = i < GW_COUNT(awkward) ? awkward[i] : (uint32_t)gw_random_below(trial, INT64_C(1) << 32);
    trial->source = gw_input_words(trial, rows, width, words);
    gw_matrix y = gw_result(trial, trial->source->shape, rows, NULL);
    trial->forms[0].elementwise =
        (gw_elementwise_problem){.rows = rows, .width = width, .x = trial->source->matrix, .y = y};
}

static bool build_case(gw_trial *trial, int number)
{
    if (number >= ARITHMETIC_CASES) {
        build_copy(trial, copy_shapes[number - ARITHMETIC_CASES][0], copy_shapes[number - ARITHMETIC_CASES][1]);
        return true;
    }
    const elementwise_case *spec = &cases[number / VARIANTS];
    gw_elementwise_problem *map = &trial->forms[0].elementwise;
    *map = (gw_elementwise_problem){.rows = spec->rows, .width = spec->width, .activation = spec->activation};
    int64_t live = gw_input_live_rows(trial, spec->rows, spec->live, &map->live_rows);
    gw_trial_note_placement(trial, spec->placement);

    map->gated = number / VARIANTS >= FIRST_GATED_CASE;
    gw_shape shape = {spec->rows, map->gated ? 2 * spec->width : spec->width, gw_case_type(number), spec->placement};
    map->x = gw_random_input(trial, shape, live, (gw_spread){.radius = spec->radius});
    shape.width = spec->width;
    shape.dtype = gw_case_type(number / GW_CASE_TYPES);
    gw_shape addend = shape;
    if (spec->projected_width) {
        addend.width = map->addend_width = spec->projected_width;
        map->projection = gw_random_vector(trial, addend.width, (gw_spread){.radius = 1});
    }
    if (spec->adds)
        map->addend = gw_random_input(trial, addend, live, (gw_spread){.radius = 1});
    map->y = gw_result(trial, shape, live, reference);
    return true;
}

const gw_suite gw_elementwise_suite = {
    .op = &gw_elementwise_op, .cases = ARITHMETIC_CASES + GW_COUNT(copy_shapes), .build_case = build_case};
