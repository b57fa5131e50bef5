/* Recording, fusion and the preparation of weights. */
#include "fixture.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static const int32_t ragged[] = {5, 1, 17, 2, 9};

static void assert_outputs_match(fixture *f)
{
    fixture_finish(f);
    gw_batch batch = random_batch(f, ragged, GW_COUNT(ragged));
    for (gw_output output = 0; output < GW_OUTPUTS; output++)
        if (gw_graph_output_width(f->graph, output))
            assert_matches_reference(f, output, &batch);
}

static void post_norm(fixture *f)
{
    record_transformer(f, 2, 128, 4, false);
    assert_outputs_match(f);
}

static void pre_norm(fixture *f)
{
    record_transformer(f, 2, 64, 1, true);
    assert_outputs_match(f);
}

static void odd_sizes(fixture *f)
{
    record_transformer(f, 2, 21, 3, false);
    assert_outputs_match(f);
}

static void transformers_match_the_reference(void **state)
{
    (void)state;
    on_every_backend(post_norm);
    on_every_backend(pre_norm);
    on_every_backend(odd_sizes);
}

enum { RANDOM_WIDTH = 64, RANDOM_OPS = 14 };

static gw_value random_op(fixture *f, gw_value x, gw_value other)
{
    static const gw_activation activations[] = {GW_IDENTITY, GW_GELU, GW_RELU, GW_TANH};
    switch (random_below(f, 10)) {
    case 0:
        return gw_add(f->graph, x, random_lookup(f, RANDOM_WIDTH, (gw_index)random_below(f, GW_INDICES)));
    case 1:
        return gw_add(f->graph, x, other);
    case 2:
        return gw_add(f->graph, other, random_linear(f, x, 1, RANDOM_WIDTH));
    case 3:
        return gw_activate(f->graph, x, activations[random_below(f, GW_COUNT(activations))]);
    case 4:
        return gw_self_attention(f->graph, random_linear(f, x, 3, RANDOM_WIDTH), 2, 0.03f, random_below(f, 2));
    case 5:
    case 6:
        return random_norm(f, x);
    default:
        return random_linear(f, x, 2, RANDOM_WIDTH / 2);
    }
}

/* Mostly chains, which fuse; the branches, shared values and dead ends are what must not. */
static void record_random_graph(fixture *f)
{
    static const gw_pooling modes[] = {GW_POOL_LAST, GW_POOL_MEAN};
    gw_value values[RANDOM_OPS] = {random_lookup(f, RANDOM_WIDTH, GW_TOKEN_IDS)};
    for (int32_t i = 1; i < RANDOM_OPS; i++) {
        gw_value x = values[random_below(f, 5) ? i - 1 : random_below(f, i)];
        values[i] = random_op(f, x, values[gw_max(0, i - 1 - random_below(f, 3))]);
    }
    gw_value pooled = gw_pool_tokens(f->graph, values[RANDOM_OPS - 1], modes, 2, random_below(f, 2));
    gw_value normed = random_norm(f, random_linear(f, pooled, 1, 24));
    gw_graph_set_output(f->graph, GW_HIDDEN_STATES, values[random_below(f, RANDOM_OPS)]);
    gw_graph_set_output(f->graph, GW_EMBEDDINGS, pooled);
    gw_graph_set_output(f->graph, GW_LOGITS, gw_add(f->graph, normed, random_linear(f, normed, 1, 24)));
}

static void random_graphs(fixture *model)
{
    for (uint64_t seed = 0; seed < (model->on.dtype == GW_F32 ? 100 : 15); seed++) {
        fixture f = fixture_open(model->on, seed);
        record_random_graph(&f);
        assert_outputs_match(&f);
        fixture_close(&f);
    }
}

static void random_graphs_match_the_reference(void **state)
{
    (void)state;
    on_every_backend(random_graphs);
}

static void note_initial(void *user, const gw_kernel_report *report)
{
    char *initials = user;
    assert_true((report->chosen != NULL) != (report->declined != NULL));
    if (report->chosen) {
        assert_int_equal(report->step, strlen(initials));
        initials[report->step] = (char)(strcmp(report->op, "elementwise") == 0 ? 'c' : report->op[0]);
    }
}

/* A letter a kernel: embedding, gemm, attention, norm, pool, and c for an elementwise copy. */
static void assert_kernels(const fixture *f, gw_output output, const char *expected)
{
    char initials[64] = "";
    assert_ok(gw_graph_explain(f->graph, output, 3, 100, note_initial, initials, &last_error));
    assert_string_equal(initials, expected);
}

static void a_layer_takes_seven_kernels_or_five_with_folded_norms(void **state)
{
    (void)state;
    static const struct {
        bool folds, pre_norm;
        gw_output output;
        const char *kernels;
    } cases[] = {
        {false, false, GW_HIDDEN_STATES, "egagnggngagnggn"}, {true, false, GW_HIDDEN_STATES, "cegaggggagggn"},
        {true, false, GW_EMBEDDINGS, "cegaggggagggnpn"},     {true, false, GW_LOGITS, "cegaggggagggnpgg"},
        {true, true, GW_HIDDEN_STATES, "cegaggggagggn"},
    };
    for (size_t i = 0; i < GW_COUNT(cases); i++) {
        fixture f = fixture_open(cpu_backend(GW_F16, cases[i].folds), 1);
        record_transformer(&f, 2, 32, 1, cases[i].pre_norm);
        fixture_finish(&f);
        assert_kernels(&f, cases[i].output, cases[i].kernels);
        fixture_close(&f);
    }
}

/* Pre-norm, with its table tied to its last layer. */
static void record_decoder(fixture *f, int layers, int64_t width)
{
    gw_graph *g = f->graph;
    const gw_tensor words = random_tensor(f, VOCABULARY, width, 0, 1);
    gw_value x = gw_scaled_lookup(g, GW_DECODER, &words, GW_TOKEN_IDS, 1);
    for (int i = 0; i < layers; i++) {
        gw_value h = gw_self_attention(g, random_linear(f, random_norm(f, x), 3, width), 2, 1, true);
        x = gw_add(g, x, random_linear(f, h, 1, width));
        h = gw_activate(g, random_linear(f, random_norm(f, x), 1, width), GW_GELU_TANH);
        x = gw_add(g, x, random_linear(f, h, 1, width));
    }
    const gw_linear_weights head = {.parts = 1, .weight = {words}};
    gw_graph_set_output(g, GW_NEXT_TOKEN_LOGITS, gw_linear(g, random_norm(f, x), &head));
}

/* b is beam attention and s the search. Prompts need nothing of the last layer but its keys and values. */
static void a_decoder_layer_takes_five_kernels_and_a_tied_table_is_held_once(void **state)
{
    (void)state;
    fixture f = fixture_open(cpu_backend(GW_F16, true), 1);
    record_decoder(&f, 2, 32);
    fixture_finish(&f);
    assert_kernels(&f, GW_NEXT_TOKEN_LOGITS,
                   "cegagggg"
                   "egbggggbgggngs");
    const gw_step *head = &f.graph->steps[f.graph->outputs[GW_NEXT_TOKEN_LOGITS]];
    assert_ptr_equal(head->constants.weights.data, f.graph->steps[1].constants.tables[0].data);
    assert_int_equal(head->dtype, GW_F32);
    fixture_close(&f);
}

static void a_hopper_gpu_folds_norms_in_16_bits_only(void **state)
{
    (void)state;
    const gw_device h100 = {.kind = GW_CUDA, .sm = 90, .processors = 132, .max_shared_bytes = 227 * 1024};
    gw_device a100 = h100;
    a100.sm = 80;
    const struct {
        backend on;
        int norms;
    } cases[] = {{{.device = h100, .dtype = GW_F16}, 1},
                 {{.device = h100, .dtype = GW_BF16}, 1},
                 {{.device = h100, .dtype = GW_F32}, 4},
                 {{.device = a100, .dtype = GW_F16}, 4}};
    for (size_t i = 0; i < GW_COUNT(cases); i++) {
        fixture f = fixture_open(cases[i].on, 1);
        record_transformer(&f, 2, 128, 2, false);
        assert_ok(gw_graph_fuse(f.graph, &last_error));
        int norms = 0;
        for (int32_t number = 1; number <= f.graph->outputs[GW_HIDDEN_STATES]; number++)
            norms += f.graph->steps[number].kind == GW_STEP_NORM;
        assert_int_equal(norms, cases[i].norms);
        fixture_close(&f);
    }
}

static void weights_lie_in_the_order_of_their_use(void **state)
{
    (void)state;
    fixture f = fixture_open(cpu_backend(GW_F16, true), 1);
    record_transformer(&f, 2, 32, 1, false);
    fixture_finish(&f);
    gw_plan *plan;
    assert_ok(
        gw_plan_create(f.graph, (gw_bucket){.output = GW_LOGITS, .sequences = 1, .tokens = 8}, &plan, &last_error));
    const void *next = NULL;
    for (int32_t i = plan->launch_count - 1; i >= 0; i--) {
        if (plan->launches[i].op != &gw_gemm_op)
            continue;
        const gw_gemm_problem *gemm = &plan->launches[i].call.problem.gemm;
        assert_true(gemm->constant_weights && (!next || gemm->w.data < next));
        assert_int_equal(((char *)gemm->w.data - (char *)f.graph->constants) % GW_PLACEMENT_ALIGNMENT, 0);
        next = gemm->w.data;
    }
    gw_plan_destroy(plan);
    fixture_close(&f);
}

static void folded_rows_sum_to_less_than_an_ulp(void **state)
{
    (void)state;
    enum { K = 768, N = 32 };
    fixture f = fixture_open(cpu_backend(GW_BF16, true), 1);
    gw_value y = random_linear(&f, random_norm(&f, random_linear(&f, random_lookup(&f, 8, GW_TOKEN_IDS), 1, K)), 1, N);
    gw_graph_set_output(f.graph, GW_HIDDEN_STATES, y);
    fixture_finish(&f);
    /* Weights reach 0.09, where an ulp is 2^-11. Rounding to nearest would leave sums of about 2^-9. */
    for (int64_t row = 0; row < N; row++) {
        float weights[K];
        double sum = 0;
        gw_widen(weights, gw_matrix_at(f.graph->steps[y.node].constants.weights, row, 0), GW_BF16, K);
        for (int i = 0; i < K; i++)
            sum += weights[i];
        assert_true(fabs(sum) <= 0x1p-12);
    }
    fixture_close(&f);
}

static void long_table(fixture *f)
{
    enum { ROWS = 70000, WIDTH = 64 };
    gw_tensor table = random_tensor(f, ROWS, WIDTH, 0, 1);
    gw_graph_set_output(f->graph, GW_HIDDEN_STATES, gw_lookup(f->graph, &table, GW_TOKEN_IDS));
    fixture_finish(f);
    const int32_t ids[] = {0, 65535, 65551, 65552, ROWS - 1}, offsets[] = {0, GW_COUNT(ids)};
    assert_matches_reference(f, GW_HIDDEN_STATES, &(gw_batch){.sequences = 1, .offsets = offsets, .indices = {ids}});
    gw_dtype held = gw_graph_copies(f->graph) ? f->on.dtype : table.dtype;
    assert_int_equal(gw_graph_weight_bytes(f->graph), ROWS * WIDTH * gw_dtype_size(held));
}

static void a_table_may_be_longer_than_the_staging_memory(void **state)
{
    (void)state;
    on_every_backend(long_table);
}

static void mapped_weights_can_be_read_again_after_loading(void **state)
{
    (void)state;
    enum { WIDTH = 64, SKIPPED = 100 };
    fixture f = fixture_open(cpu_backend(GW_F32, false), 1);
    gw_tensor weight = random_tensor(&f, WIDTH, WIDTH, 0, 0.2f);
    const size_t bytes = (size_t)WIDTH * WIDTH * (size_t)gw_dtype_size(weight.dtype);
    FILE *file = tmpfile();
    if (!file) {
        fail_msg("cannot create a temporary file");
        return;
    }
    assert_true(fseek(file, SKIPPED, SEEK_SET) == 0 && fwrite(weight.data, bytes, 1, file) && !fflush(file));
    char *mapping = mmap(NULL, SKIPPED + bytes, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    assert_ptr_not_equal(mapping, MAP_FAILED);
    weight.data = mapping + SKIPPED;
    weight.mapped = true;
    const gw_linear_weights linear = {.parts = 1, .weight = {weight}};
    gw_graph_set_output(f.graph, GW_HIDDEN_STATES, gw_linear(f.graph, random_lookup(&f, WIDTH, GW_TOKEN_IDS), &linear));
    assert_outputs_match(&f);
    fixture_close(&f);
    assert_int_equal(munmap(mapping, SKIPPED + bytes), 0);
    assert_int_equal(fclose(file), 0);
}

static gw_status finish_with_weight(gw_dtype dtype, float weight)
{
    fixture f = fixture_open(cpu_backend(dtype, false), 1);
    const float row[] = {1, weight};
    gw_linear_weights linear = {.parts = 1, .weight = {{.data = row, .rows = 1, .columns = 2, .dtype = GW_F32}}};
    gw_graph_set_output(f.graph, GW_HIDDEN_STATES, gw_linear(f.graph, random_lookup(&f, 2, GW_TOKEN_IDS), &linear));
    gw_status status = gw_graph_finish(f.graph, 1, &last_error);
    fixture_close(&f);
    return status;
}

static void a_weight_that_overflows_fp16_is_refused(void **state)
{
    (void)state;
    assert_ok(finish_with_weight(GW_F16, 65519));
    assert_ok(finish_with_weight(GW_F16, INFINITY));
    assert_ok(finish_with_weight(GW_BF16, 65520));
    assert_int_equal(finish_with_weight(GW_F16, -65520), GW_UNSUPPORTED);
    assert_reason_has("use bf16 or fp32");
}

/* Records one mistake, and returns words of its reason; NULL past the last. */
static const char *record_mistake(fixture *f, int which)
{
    gw_graph *graph = f->graph;
    const gw_pooling mean = GW_POOL_MEAN;
    const gw_value x = random_lookup(f, 12, GW_TOKEN_IDS), pooled = gw_pool_tokens(graph, x, &mean, 1, false);
    const gw_tensor row = random_tensor(f, 1, 12, 0, 1), short_row = random_tensor(f, 1, 11, 0, 1);
    switch (which) {
    case 0:
        return gw_add(graph, x, random_lookup(f, 8, GW_POSITIONS)), "width 12 and 8";
    case 1:
        return gw_add(graph, x, pooled), "rows of tokens and rows of sequences";
    case 2:
        return gw_layer_norm(graph, x, &(gw_norm_weights){.gain = row, .shift = short_row}),
               "shift is 1 x 11, but must be 1 x 12";
    case 3:
        return gw_layer_norm(graph, x, &(gw_norm_weights){.gain = row, .shift = row, .epsilon = NAN}), "epsilon";
    case 4:
        return gw_linear(graph, x, &(gw_linear_weights){.parts = 1, .weight = {short_row}}), "weight is 1 x 11";
    case 5:
        return gw_linear(graph, x, &(gw_linear_weights){.parts = 1, .weight = {row}, .bias = {row}}),
               "bias is 1 x 12, but must be 1 x 1";
    case 6:
        return gw_linear(graph, x, &(gw_linear_weights){.parts = 2, .weight = {row}}), "missing";
    case 7:
        return gw_self_attention(graph, x, 3, 1, false), "3 heads";
    case 8:
        return gw_self_attention(graph, pooled, 1, 1, false), "already pooled";
    case 9:
        return gw_pool_tokens(graph, x, &mean, 0, false), "0 modes";
    case 10:
        return gw_unit_length(graph, (gw_value){99}), "not a value";
    default:
        return NULL;
    }
}

static void recording_keeps_its_first_mistake(void **state)
{
    (void)state;
    const char *words = "";
    for (int which = 0; words; which++) {
        fixture f = fixture_open(cpu_backend(GW_F32, false), 1);
        words = record_mistake(&f, which);
        if (words) {
            gw_graph_set_output(f.graph, GW_LOGITS, gw_activate(f.graph, (gw_value){0}, GW_RELU));
            assert_int_equal(gw_graph_finish(f.graph, 1, &last_error), GW_INVALID);
            assert_reason_has(words);
        }
        fixture_close(&f);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(transformers_match_the_reference),
        cmocka_unit_test(random_graphs_match_the_reference),
        cmocka_unit_test(a_layer_takes_seven_kernels_or_five_with_folded_norms),
        cmocka_unit_test(a_decoder_layer_takes_five_kernels_and_a_tied_table_is_held_once),
        cmocka_unit_test(a_hopper_gpu_folds_norms_in_16_bits_only),
        cmocka_unit_test(weights_lie_in_the_order_of_their_use),
        cmocka_unit_test(folded_rows_sum_to_less_than_an_ulp),
        cmocka_unit_test(a_table_may_be_longer_than_the_staging_memory),
        cmocka_unit_test(mapped_weights_can_be_read_again_after_loading),
        cmocka_unit_test(a_weight_that_overflows_fp16_is_refused),
        cmocka_unit_test(recording_keeps_its_first_mistake),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
