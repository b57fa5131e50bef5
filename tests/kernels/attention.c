#include "harness.h"
#include "ops/rows.h"
#include "reference.h"

#include <math.h>

enum { MAX_LISTED = 12 };

typedef enum qkv_layout {
    STACKED, /* a token's row holds all heads of q, then of k, then of v */
    BY_HEAD, /* it holds q, k and v of each head in turn */
    APART
} qkv_layout;

typedef struct attention_case {
    int sequences;
    int lengths[MAX_LISTED];
    int shortest, longest; /* where longest is not 0, lengths are random instead */
    int spare;             /* rows after the last sequence */
    int heads;
    int head_size; /* 0: both 32 and 64 */
    bool causal;
    int reach;          /* of a relative bias; 0: none */
    float sharpness;    /* multiplies the usual scale; 0 stands for 1 */
    bool second_is_nan; /* that sequence's results do not count */
    qkv_layout layout;
    gw_placement placement;
} attention_case;

static const attention_case cases[] = {
    {.sequences = 1, .lengths = {1}, .heads = 1},
    {.sequences = 1, .lengths = {64}, .heads = 2, .layout = APART},
    {.sequences = 1, .lengths = {128}, .heads = 12},
    {.sequences = 1, .lengths = {7}, .spare = 1, .heads = 12},
    {.sequences = 3, .lengths = {63, 64, 65}, .spare = 64, .heads = 3},
    {.sequences = 3, .lengths = {127, 128, 129}, .heads = 2, .layout = BY_HEAD, .placement = GW_GAPS},
    {.sequences = 9, .lengths = {0, 1, 0, 0, 17, 2, 193, 0, 0}, .spare = 300, .heads = 2},
    {.sequences = 2, .lengths = {0, 0}, .spare = 8, .heads = 2},
    {.sequences = 2, .lengths = {511, 257}, .spare = 3, .heads = 1},
    {.sequences = 1, .lengths = {700}, .spare = 68, .heads = 1},
    {.sequences = 33, .longest = 40, .spare = 9, .heads = 3},
    {.sequences = 70, .longest = 140, .spare = 1, .heads = 1, .layout = APART, .placement = GW_GAPS},
    {.sequences = 1100, .longest = 5, .spare = 20, .heads = 2},
    {.sequences = 4, .lengths = {70, 100, 5, 130}, .heads = 2, .second_is_nan = true},
    {.sequences = 7, .lengths = {1, 63, 0, 64, 65, 128, 129}, .spare = 5, .heads = 2, .causal = true},
    {.sequences = 2, .lengths = {700, 255}, .heads = 1, .causal = true},
    {.sequences = 3, .lengths = {300, 1, 65}, .spare = 2, .heads = 2, .sharpness = 40},
    {.sequences = 2, .lengths = {200, 3}, .heads = 2, .sharpness = 40, .causal = true},
    {.sequences = 2, .lengths = {70, 9}, .heads = 1, .sharpness = -1},

    /* Several tiles for each multiprocessor. */
    {.sequences = 24, .shortest = 100, .longest = 400, .spare = 100, .heads = 12},

    /* What only the general kernels take. */
    {.sequences = 2, .lengths = {33, 70}, .heads = 2, .placement = GW_UNALIGNED},
    {.sequences = 3, .lengths = {5, 0, 66}, .spare = 2, .heads = 3, .head_size = 4},
    {.sequences = 2, .lengths = {129, 12}, .heads = 2, .head_size = 26, .causal = true},
    {.sequences = 2, .lengths = {65, 31}, .spare = 1, .heads = 2, .head_size = 80, .layout = BY_HEAD},
    {.sequences = 1, .lengths = {130}, .heads = 2, .head_size = 128},
    {.sequences = 2, .lengths = {40, 67}, .heads = 1, .head_size = 256},
    {.sequences = 3, .lengths = {300, 1, 33}, .spare = 2, .heads = 3, .reach = 128},
    {.sequences = 2, .lengths = {5, 140}, .heads = 2, .reach = 9, .causal = true},
};

enum { VARIANTS = 2 * GW_CASE_TYPES };

/* One head of an operand, on the host. */
typedef struct host_head {
    const float *values;
    int64_t stride;
} host_head;

static host_head head_of(const gw_trial *trial, gw_heads heads, int64_t head)
{
    return (host_head){gw_host_values(trial, heads.data) + head * heads.head_stride, gw_host_width(trial, heads.data)};
}

static void attend(const gw_trial *trial, int64_t head, int64_t query, int64_t first, int64_t count, gw_attended *keys,
                   gw_bounded *out)
{
    const gw_attention_problem *attention = &trial->forms[0].attention;
    host_head q = head_of(trial, attention->q, head), k = head_of(trial, attention->k, head);
    host_head v = head_of(trial, attention->v, head);
    for (int64_t j = 0; j < count; j++)
        keys[j] = (gw_attended){k.values + (first + j) * k.stride, v.values + (first + j) * v.stride,
                                gw_expect_bias(trial, attention->relative, head, first + j - query)};
    gw_expect_attention(
        (gw_query){q.values + query * q.stride, attention->head_size, attention->scale, attention->dtype}, keys, count,
        out);
}

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_attention_problem *attention = &trial->forms[0].attention;
    const int32_t *bounds = gw_host_integers(trial, attention->queries.offsets);
    while (bounds[1] <= row)
        bounds++;
    int64_t keys = (attention->causal ? row + 1 : bounds[1]) - bounds[0];
    gw_attended *attended = gw_alloc((size_t)keys, sizeof *attended);
    if (!attended)
        gw_give_up("out of memory");
    for (int64_t head = 0; head < attention->heads; head++)
        attend(trial, head, row, bounds[0], keys, attended, out + head * attention->head_size);
    gw_free(attended);
}

static int32_t *make_offsets(gw_trial *trial, const attention_case *spec)
{
    int32_t *offsets = gw_trial_alloc(trial, spec->sequences + 1, sizeof *offsets);
    for (int b = 0; b < spec->sequences; b++) {
        int length = spec->longest ? spec->shortest + (int)gw_random_below(trial, spec->longest - spec->shortest + 1)
                                   : spec->lengths[b];
        offsets[b + 1] = offsets[b] + length;
        if (spec->sequences <= MAX_LISTED)
            gw_text_append(trial->notes, sizeof trial->notes, "%s %d", b ? "" : ", lengths", length);
    }
    return offsets;
}

/* The radius gives logits a deviation of 4/3, so that weights differ widely and every key still matters. */
static gw_matrix random_tokens(gw_trial *trial, const attention_case *spec, const int32_t *offsets, gw_shape shape)
{
    float *values = gw_random_values(trial, shape, offsets[spec->sequences], (gw_spread){.radius = 2});
    if (spec->second_is_nan)
        for (int64_t i = offsets[1] * shape.width; i < offsets[2] * shape.width; i++)
            values[i] = NAN;
    return gw_input(trial, shape, values);
}

static void add_inputs(gw_trial *trial, const attention_case *spec, const int32_t *offsets, gw_shape shape)
{
    gw_attention_problem *attention = &trial->forms[0].attention;
    gw_heads *operands[] = {&attention->q, &attention->k, &attention->v};
    int64_t size = spec->head_size, width = shape.width;
    if (spec->layout == APART) {
        for (int i = 0; i < 3; i++) {
            gw_matrix own = random_tokens(trial, spec, offsets, shape);
            *operands[i] = (gw_heads){own.data, own.stride, size, 0};
        }
        return;
    }
    shape.width *= 3;
    gw_matrix qkv = random_tokens(trial, spec, offsets, shape);
    for (int i = 0; i < 3; i++)
        *operands[i] = spec->layout == STACKED ? (gw_heads){gw_matrix_at(qkv, 0, i * width), qkv.stride, size, 0}
                                               : (gw_heads){gw_matrix_at(qkv, 0, i * size), qkv.stride, 3 * size, 0};
}

static void build(gw_trial *trial, const attention_case *spec, gw_dtype dtype)
{
    const int32_t *offsets = make_offsets(trial, spec);
    int64_t live = offsets[spec->sequences];
    gw_attention_problem *attention = &trial->forms[0].attention;
    const gw_side tokens = {live + spec->spare, gw_input_integers(trial, spec->sequences + 1, offsets), NULL};
    *attention = (gw_attention_problem){
        .sequences = spec->sequences,
        .queries = tokens,
        .keys = tokens,
        .kv_heads = spec->heads,
        .value_size = spec->head_size,
        .heads = spec->heads,
        .head_size = spec->head_size,
        .dtype = dtype,
        .scale = (spec->sharpness != 0 ? spec->sharpness : 1) / sqrtf((float)spec->head_size),
        .constant_offsets = spec->sequences % 2 == 0,
        .causal = spec->causal,
        .relative = gw_random_bias(trial, spec->heads, spec->reach),
    };
    gw_text_append(trial->notes, sizeof trial->notes, ", scale %.3g%s", attention->scale,
                   spec->second_is_nan ? ", NaN in the second sequence" : "");
    gw_trial_note_placement(trial, spec->placement);

    gw_shape shape = {attention->queries.rows, (int64_t)spec->heads * spec->head_size, dtype, spec->placement};
    add_inputs(trial, spec, offsets, shape);
    gw_matrix out = gw_result(trial, shape, live, reference);
    attention->out = (gw_heads){out.data, out.stride, spec->head_size, 0};
    if (spec->second_is_nan)
        for (int64_t row = offsets[1]; row < offsets[2]; row++)
            trial->live[row] = false;
}

static bool build_case(gw_trial *trial, int number)
{
    attention_case spec = cases[number / VARIANTS];
    bool second_size = number % VARIANTS >= GW_CASE_TYPES, large = spec.sequences * spec.shortest > 1000;
    if ((spec.head_size && second_size) || (large && gw_trial_on_cpu(trial)))
        return false;
    if (!spec.head_size)
        spec.head_size = second_size ? 32 : 64;
    if (large)
        trial->sample_step = 7;
    build(trial, &spec, gw_case_type(number));
    return true;
}

static double build_bench(gw_trial *trial, const gw_bench_request *request)
{
    int batch = (int)request->sizes[0], heads = (int)request->sizes[1], length = (int)request->sizes[2];
    int size = (int)request->sizes[3];
    if ((int64_t)batch * length > INT32_MAX)
        gw_give_up("%d sequences of %d are too many tokens", batch, length);
    attention_case spec = {
        .sequences = batch, .shortest = length, .longest = length, .heads = heads, .head_size = size};
    build(trial, &spec, request->dtype);
    return 4.0 * batch * heads * length * length * size;
}

const gw_suite gw_attention_suite = {.op = &gw_attention_op,
                                     .cases = GW_COUNT(cases) * VARIANTS,
                                     .build_case = build_case,
                                     .sizes = 4,
                                     .default_shapes = "1x12x128x64,1x12x512x64,8x12x128x64,8x12x512x64,8x12x128x32",
                                     .build_bench = build_bench};
