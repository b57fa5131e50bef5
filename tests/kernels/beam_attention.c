#include "harness.h"
#include "reference.h"

#include <math.h>

enum { MAX_INPUTS = 5, DONE = -1 };

typedef struct beam_case {
    int inputs, beams, heads, head_size;
    int shared[MAX_INPUTS]; /* or DONE */
    int cached[MAX_INPUTS]; /* positions, with the newest; all 0: there is no cache */
    int reach;              /* of a relative bias; 0: none */
    float sharpness;        /* multiplies the usual scale; 0 stands for 1 */
    bool checks_cache;      /* the result to check is what it appends, at the first position */
    bool in_any_order;      /* the inputs' shared keys, of which each has as many */
    gw_placement placement;
} beam_case;

static const beam_case cases[] = {
    {1, 1, 1, 64, .shared = {1}},
    {1, 4, 8, 64, .shared = {32}},
    {4, 5, 2, 64, .shared = {127, DONE, 128, 129}, .placement = GW_GAPS},
    {2, 4, 3, 64, .shared = {1500, 3}},
    {2, 32, 1, 32, .shared = {17, 300}, .sharpness = 40},
    {2, 3, 2, 26, .shared = {70, 5}, .placement = GW_UNALIGNED},
    {1, 2, 2, 128, .shared = {97}},
    {3, 5, 2, 64, .shared = {700, 700, 700}, .in_any_order = true},
    {2, 19, 2, 64, .shared = {65, 1100}, .sharpness = 40},

    {1, 1, 1, 64, .shared = {0}, .cached = {1}},
    {1, 1, 12, 64, .shared = {31}, .cached = {64}},
    {5, 4, 2, 64, .shared = {0, 111, DONE, 112, 400}, .cached = {17, 17, 17, 18, 3}},
    {2, 32, 2, 32, .shared = {0, 0}, .cached = {40, 150}, .reach = 20, .placement = GW_GAPS},
    {1, 3, 2, 64, .shared = {9}, .cached = {700}, .reach = 128, .sharpness = 40},
    {2, 2, 3, 13, .shared = {4, 1}, .cached = {5, 6}, .reach = 2, .placement = GW_UNALIGNED},
    {2, 3, 1, 256, .shared = {40, 2}, .cached = {30, 1}},

    {3, 4, 2, 64, .shared = {0, DONE, 200}, .cached = {1, 1, 1}, .checks_cache = true},
    {1, 3, 2, 13, .shared = {5}, .cached = {1}, .checks_cache = true, .placement = GW_UNALIGNED},
    {1, 1, 2, 128, .shared = {5}, .cached = {1}, .checks_cache = true},
};

static const float *host_row(const gw_trial *trial, gw_heads heads, int64_t token, int64_t head)
{
    return gw_host_values(trial, heads.data) + token * gw_host_width(trial, heads.data) + head * heads.head_stride;
}

static int64_t shared_by(const gw_beam_attention_problem *attention, const int32_t *bounds)
{
    return attention->shared_keys ? attention->shared_keys : bounds[1] - bounds[0];
}

static gw_attended key_at(const gw_trial *trial, int64_t row, int64_t head, int64_t position, int64_t keys)
{
    const gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    const gw_beam_cache *cache = &attention->cache;
    const int64_t input = row / attention->beams;
    const int32_t *bounds = gw_host_integers(trial, attention->offsets) + input;
    const int64_t own = position - shared_by(attention, bounds);
    gw_heads k = attention->k, v = attention->v;
    int64_t token = bounds[0] + position;
    if (own >= 0) {
        const uint8_t *slots = (const uint8_t *)gw_host_integers(trial, (const void *)cache->slots);
        const bool newest = position == keys - 1;
        k = newest ? cache->new_k : cache->k;
        v = newest ? cache->new_v : cache->v;
        token =
            newest ? row
                   : (own * attention->inputs + input) * attention->beams + slots[row * cache->slots_stride + position];
    }
    return (gw_attended){host_row(trial, k, token, head), host_row(trial, v, token, head),
                         gw_expect_bias(trial, attention->bias, head, position - (keys - 1))};
}

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    const int64_t input = row / attention->beams;
    const int32_t *bounds = gw_host_integers(trial, attention->offsets) + input;
    const int32_t *lengths = gw_host_integers(trial, attention->cache.lengths);
    const int64_t count = lengths ? lengths[input] : shared_by(attention, bounds);
    gw_attended *keys = gw_alloc((size_t)count, sizeof *keys);
    if (!keys)
        gw_give_up("out of memory");
    for (int64_t head = 0; head < attention->heads; head++) {
        for (int64_t j = 0; j < count; j++)
            keys[j] = key_at(trial, row, head, j, count);
        const gw_query query = {host_row(trial, attention->q, row, head), attention->head_size, attention->scale,
                                lengths ? GW_F32 : attention->dtype};
        gw_expect_attention(query, keys, count, out + head * attention->head_size);
    }
    gw_free(keys);
}

static void appended(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    const float *key_and_value = host_row(trial, attention->cache.new_k, row, 0);
    for (int64_t i = 0; i < trial->output->shape.width; i++)
        out[i] = gw_exactly(key_and_value[i]);
}

static gw_heads part_of(const beam_case *spec, gw_matrix matrix, int64_t part)
{
    return (gw_heads){gw_matrix_at(matrix, 0, part * spec->heads * spec->head_size), matrix.stride, spec->head_size, 0};
}

/* It already holds each newest entry, so that a kernel which appends to the wrong place changes an input. */
static gw_matrix filled_cache(gw_trial *trial, const beam_case *spec, gw_shape shape)
{
    const gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    const int64_t rows = shape.rows;
    shape.rows *= attention->cache.capacity;
    float *values = gw_random_values(trial, shape, shape.rows, (gw_spread){.radius = 2});
    for (int64_t row = 0; row < rows; row++) {
        const int64_t input = row / spec->beams, last = spec->cached[input] - 1;
        const float *newest = host_row(trial, attention->cache.new_k, row, 0);
        for (int64_t position = last; position < attention->cache.capacity; position++)
            for (int64_t i = 0; i < shape.width; i++)
                values[(position * rows + row) * shape.width + i] =
                    position == last && spec->shared[input] != DONE ? newest[i] : NAN;
    }
    return gw_input(trial, shape, values);
}

/* `shape` has a key and a value for each beam. */
static void add_cache(gw_trial *trial, const beam_case *spec, gw_matrix qkv, gw_shape shape)
{
    gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    gw_beam_cache *cache = &attention->cache;
    int32_t lengths[MAX_INPUTS];
    *cache = (gw_beam_cache){.new_k = part_of(spec, qkv, 1), .new_v = part_of(spec, qkv, 2)};
    for (int i = 0; i < spec->inputs; i++) {
        lengths[i] = (int32_t)gw_max(spec->shared[i], 0) + spec->cached[i];
        cache->capacity = gw_max(cache->capacity, spec->cached[i]);
        cache->slots_stride = gw_max(cache->slots_stride, gw_round_up(lengths[i], 16));
    }
    uint8_t *slots = gw_trial_alloc(trial, shape.rows * cache->slots_stride, 1);
    for (int64_t i = 0; i < shape.rows * cache->slots_stride; i++)
        slots[i] = (uint8_t)gw_random_below(trial, spec->beams);
    cache->slots = gw_input_words(trial, 1, shape.rows * cache->slots_stride / 4, slots)->matrix.data;
    cache->lengths = gw_input_integers(trial, spec->inputs, lengths);
    const gw_matrix entries =
        spec->checks_cache ? gw_result(trial, shape, shape.rows, appended) : filled_cache(trial, spec, shape);
    cache->k = part_of(spec, entries, 0);
    cache->v = part_of(spec, entries, 1);
    attention->bias = gw_random_bias(trial, spec->heads, spec->reach);
}

static bool build_case(gw_trial *trial, int number)
{
    const beam_case *spec = &cases[number / GW_CASE_TYPES];
    int32_t offsets[MAX_INPUTS + 1] = {0}, done[MAX_INPUTS];
    for (int i = 0; i < spec->inputs; i++) {
        offsets[i + 1] = offsets[i] + (int32_t)gw_max(spec->shared[i], 0);
        done[i] = spec->shared[i] == DONE;
    }
    const int64_t rows = (int64_t)spec->inputs * spec->beams, width = (int64_t)spec->heads * spec->head_size;
    const gw_dtype dtype = gw_case_type(number);
    const gw_spread spread = {.radius = 2};
    const gw_shape shared_shape = {offsets[spec->inputs] + 3, 2 * width, dtype, spec->placement};
    const gw_matrix shared = gw_random_input(trial, shared_shape, offsets[spec->inputs], spread);
    const gw_matrix qkv = gw_random_input(trial, (gw_shape){rows, 3 * width, dtype, spec->placement}, rows, spread);
    for (int i = 0; spec->in_any_order && i < spec->inputs; i++)
        offsets[i] = (spec->inputs - 1 - i) * spec->shared[0];
    gw_beam_attention_problem *attention = &trial->forms[0].beam_attention;
    *attention = (gw_beam_attention_problem){
        .inputs = spec->inputs,
        .beams = spec->beams,
        .tokens = shared_shape.rows,
        .offsets = gw_input_integers(trial, spec->inputs + 1, offsets),
        .shared_keys = spec->in_any_order ? spec->shared[0] : 0,
        .done = spec->inputs > 1 ? gw_input_integers(trial, spec->inputs, done) : NULL,
        .settled_past = number % 2 == 0,
        .heads = spec->heads,
        .head_size = spec->head_size,
        .dtype = dtype,
        .q = part_of(spec, qkv, 0),
        .k = part_of(spec, shared, 0),
        .v = part_of(spec, shared, 1),
        .scale = (spec->sharpness != 0 ? spec->sharpness : 1) / sqrtf((float)spec->head_size)};
    gw_trial_note_placement(trial, spec->placement);
    if (spec->cached[0])
        add_cache(trial, spec, qkv, (gw_shape){rows, 2 * width, dtype, spec->placement});
    const gw_shape shape = {rows, width, dtype, spec->placement};
    attention->out = part_of(
        spec, spec->checks_cache ? gw_output_buffer(trial, shape)->matrix : gw_result(trial, shape, rows, reference),
        0);
    for (int64_t row = 0; row < rows; row++)
        trial->live[row] = !done[row / spec->beams];
    return true;
}

const gw_suite gw_beam_attention_suite = {
    .op = &gw_beam_attention_op, .cases = GW_COUNT(cases) * GW_CASE_TYPES, .build_case = build_case};
