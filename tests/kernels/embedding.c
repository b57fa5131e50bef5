#include "harness.h"
#include "reference.h"

typedef struct embedding_case {
    int64_t rows, width;
    int lookups;
    bool normed;
    int live;
    gw_placement placement;
} embedding_case;

static const embedding_case cases[] = {
    {1, 1, 1, false, 0, GW_PACKED},     {9, 384, 3, true, 0, GW_PACKED},
    {130, 768, 3, true, 67, GW_PACKED}, {17, 768, 2, true, 0, GW_GAPS},
    {33, 128, 2, false, 32, GW_PACKED}, {5, 35, 3, true, 0, GW_PACKED},
    {6, 256, 3, true, 5, GW_UNALIGNED}, {3, 9001, 2, true, 0, GW_PACKED},
    {4, 1032, 1, true, 0, GW_PACKED},   {8, 64, 3, true, GW_NO_LIVE_ROWS, GW_PACKED},
    {3, 9001, 2, false, 0, GW_PACKED},
};

/* For each type of y: tables of that type, of FP32, of mixed types, and of e4m3. */
enum { VARIANTS = 4 * GW_CASE_TYPES };

static void reference(const gw_trial *trial, int64_t row, gw_bounded *out)
{
    const gw_embedding_problem *embedding = &trial->forms[0].embedding;
    for (int64_t i = 0; i < embedding->width; i++)
        out[i] = gw_exactly(0);
    for (int lookup = 0; lookup < embedding->lookups; lookup++) {
        int64_t index = gw_host_integers(trial, embedding->indices[lookup])[row];
        const float *entry = gw_host_values(trial, embedding->tables[lookup].data) + index * embedding->width;
        const float *row_scales = gw_host_values(trial, embedding->codings[lookup].scales);
        const float *centre = gw_host_values(trial, embedding->codings[lookup].centre);
        const float scale = embedding->scales[lookup];
        for (int64_t i = 0; i < embedding->width; i++) {
            gw_bounded term = gw_exactly(entry[i]);
            if (row_scales)
                term = gw_expect_product(term, gw_exactly(row_scales[index]));
            if (centre)
                term = gw_expect_sum(term, gw_exactly(centre[i]));
            out[i] = gw_expect_sum(out[i], scale != 0 ? gw_expect_product(term, gw_exactly(scale)) : term);
        }
    }
    if (embedding->norm.gain)
        gw_expect_layer_norm(trial, embedding->norm, out, embedding->width);
}

/* A dead row's index is far outside its table. */
static const int32_t *random_indices(gw_trial *trial, int64_t rows, int64_t live, int64_t entries)
{
    int32_t *indices = gw_trial_alloc(trial, rows, sizeof *indices);
    for (int64_t row = 0; row < rows; row++)
        indices[row] = row < live ? (int32_t)gw_random_below(trial, entries) : INT32_MAX;
    return gw_input_integers(trial, rows, indices);
}

static bool build_case(gw_trial *trial, int number)
{
    static const int64_t entries[GW_MAX_LOOKUPS] = {50, 20, 2};
    const embedding_case *spec = &cases[number / VARIANTS];
    gw_embedding_problem *embedding = &trial->forms[0].embedding;
    *embedding = (gw_embedding_problem){.rows = spec->rows, .width = spec->width, .lookups = spec->lookups};
    int64_t live = gw_input_live_rows(trial, spec->rows, spec->live, &embedding->live_rows);
    gw_trial_note_placement(trial, spec->placement);

    for (int i = 0; i < spec->lookups; i++) {
        const gw_dtype types[] = {gw_case_type(number), GW_F32, gw_case_type(number + i + 1), GW_E4M3};
        gw_shape table = {entries[i], spec->width, types[number % VARIANTS / GW_CASE_TYPES], spec->placement};
        embedding->tables[i] = gw_random_input(trial, table, entries[i], (gw_spread){.radius = 1, .by_row = true});
        if (table.dtype == GW_E4M3 && i < 2)
            embedding->codings[i].scales = (float *)gw_random_vector(trial, entries[i], (gw_spread){2, 1, false});
        if (table.dtype == GW_E4M3 && i == 0)
            embedding->codings[i].centre = (float *)gw_random_vector(trial, spec->width, (gw_spread){.radius = 1});
        embedding->indices[i] = random_indices(trial, spec->rows, live, entries[i]);
    }
    embedding->scales[0] = number % 2 ? 0.3f : 0;
    if (!spec->normed && number % 4 < 2) {
        trial->moments = gw_output_buffer(trial, (gw_shape){1, 2 * spec->rows, GW_F32, GW_PACKED});
        embedding->y_moments = trial->moments->matrix.data;
    }
    if (spec->normed)
        embedding->norm = gw_random_layer_norm(trial, spec->width, 0.01f);
    gw_shape result = {spec->rows, spec->width, gw_case_type(number), spec->placement};
    embedding->y = gw_result(trial, result, live, reference);
    return true;
}

const gw_suite gw_embedding_suite = {
    .op = &gw_embedding_op, .cases = GW_COUNT(cases) * VARIANTS, .build_case = build_case};
