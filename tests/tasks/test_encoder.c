/* What only a C caller meets: callbacks, capacities, statistics and memory. pytest checks the numbers. */
#include "support.h"

#include <godwit/godwit.h>

enum { INPUTS = 10, LENGTH = 4, BATCH_TOKENS = 3 * LENGTH, FLOATS = INPUTS * WIDTH };

static void write_weights(void)
{
    static const char *const layers[] = {"embeddings.word_embeddings",
                                         "embeddings.position_embeddings",
                                         "embeddings.LayerNorm",
                                         "transformer.layer.0.attention.q_lin",
                                         "transformer.layer.0.attention.k_lin",
                                         "transformer.layer.0.attention.v_lin",
                                         "transformer.layer.0.attention.out_lin",
                                         "transformer.layer.0.sa_layer_norm",
                                         "transformer.layer.0.ffn.lin1",
                                         "transformer.layer.0.ffn.lin2",
                                         "transformer.layer.0.output_layer_norm"};
    write_square_weights(layers, GW_COUNT(layers));
}

static int write_model(void **state)
{
    if (scratch_create(state) != 0)
        return 1;
    write_weights();
    scratch_write_text("config.json", "{\"model_type\":\"distilbert\",\"dim\":8,\"hidden_dim\":8,\"n_heads\":2,"
                                      "\"n_layers\":1,\"vocab_size\":8,\"max_position_embeddings\":8}");
    scratch_write_text("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\nc\n");
    scratch_write_text("tokenizer_config.json", "{\"tokenizer_class\":\"DistilBertTokenizer\"}");
    return 0;
}

typedef struct fixture {
    gw_model *model;
    gw_session *session;
    gw_input inputs[INPUTS];
    gw_request request;
    float out[FLOATS];
    gw_error err;
    int64_t done, stop_at;
} fixture;

static gw_status open_fixture(fixture *f)
{
    static const int32_t ids[INPUTS + LENGTH] = {2, 5, 6, 3, 7, 1, 0, 4, 4, 6, 5, 5, 2, 3};
    *f = (fixture){0};
    for (int i = 0; i < INPUTS; i++)
        f->inputs[i] = (gw_input){.ids = ids + i, .id_count = LENGTH};
    gw_request_init(&f->request, sizeof f->request);
    f->request.inputs = f->inputs;
    f->request.count = INPUTS;
    f->request.user = f;

    gw_model_desc model_desc;
    gw_model_desc_init(&model_desc, sizeof model_desc);
    model_desc.device = "cpu";
    model_desc.threads = 1;
    gw_session_desc session_desc;
    gw_session_desc_init(&session_desc, sizeof session_desc);
    session_desc.max_batch_tokens = BATCH_TOKENS;
    GW_TRY(gw_model_open(scratch_dir(), &model_desc, &f->model, &f->err));
    return gw_session_create(f->model, &session_desc, &f->session, &f->err);
}

static void close_fixture(fixture *f)
{
    gw_session_destroy(f->session);
    gw_model_close(f->model);
}

static gw_status embed(fixture *f)
{
    return gw_embed(f->session, &f->request, f->out, FLOATS, &f->err);
}

static gw_session_stats stats_of(const fixture *f)
{
    gw_session_stats stats = {.size = sizeof stats};
    gw_session_describe(f->session, &stats);
    return stats;
}

static void note_progress(void *user, int64_t done, int64_t total)
{
    fixture *f = user;
    assert_true(done > f->done && done <= total && total == INPUTS);
    assert_int_equal(gw_embed(f->session, &f->request, f->out, FLOATS, NULL), GW_INVALID);
    f->done = done;
}

static int stop_when_due(void *user)
{
    const fixture *f = user;
    return f->done == f->stop_at;
}

static void a_session_outlives_cancels_and_failures(void **state)
{
    (void)state;
    fixture f;
    float wanted[FLOATS];
    assert_int_equal(open_fixture(&f), GW_OK);
    assert_int_equal(embed(&f), GW_OK);
    memcpy(wanted, f.out, sizeof wanted);
    f.request.progress = note_progress;
    f.request.cancel = stop_when_due;
    f.stop_at = 6;
    assert_int_equal(embed(&f), GW_CANCELLED);
    assert_int_equal(f.done, 6);

    gw_input sound = f.inputs[7];
    f.inputs[7] = (gw_input){.text = "a \xFF", .text_size = 3};
    f.done = 0;
    f.stop_at = -1;
    assert_int_equal(embed(&f), GW_INVALID);
    assert_reason(&f.err, "input 7: ");
    assert_int_equal(f.done, 6);

    f.inputs[7] = sound;
    f.done = 0;
    memset(f.out, 0, sizeof f.out);
    assert_int_equal(embed(&f), GW_OK);
    assert_int_equal(f.done, INPUTS);
    assert_memory_equal(f.out, wanted, sizeof wanted);
    close_fixture(&f);
}

static void work_is_counted(void **state)
{
    (void)state;
    fixture f;
    assert_int_equal(open_fixture(&f), GW_OK);
    f.inputs[0] = (gw_input){.text = "a b c a b c a b c", .text_size = 17};
    assert_int_equal(embed(&f), GW_OK);
    gw_session_stats stats = stats_of(&f);
    assert_int_equal(stats.inputs, INPUTS);
    assert_int_equal(stats.truncated_inputs, 1);
    assert_int_equal(stats.tokens, 8 + (INPUTS - 1) * LENGTH);
    assert_int_equal(stats.batches, 4);
    close_fixture(&f);
}

static void outputs_must_have_room(void **state)
{
    (void)state;
    fixture f;
    assert_int_equal(open_fixture(&f), GW_OK);
    assert_int_equal(gw_embed(f.session, &f.request, f.out, FLOATS - 1, &f.err), GW_INVALID);
    assert_reason(&f.err, "room for 79 floats");
    assert_int_equal(gw_embed(f.session, &f.request, NULL, 0, NULL), GW_INVALID);
    assert_int_equal(gw_hidden_states(f.session, &f.request, f.out, FLOATS, NULL), GW_INVALID);
    assert_int_equal(gw_hidden_states(f.session, &f.request, NULL, SIZE_MAX, NULL), GW_INVALID);
    assert_int_equal(stats_of(&f).inputs, 0);

    assert_int_equal(gw_hidden_states(f.session, &f.request, NULL, 0, NULL), GW_OK);
    assert_int_equal(stats_of(&f).inputs, INPUTS);
    f.request.count = 0;
    assert_int_equal(gw_embed(f.session, &f.request, NULL, 0, NULL), GW_OK);
    close_fixture(&f);
}

static void a_warm_call_allocates_nothing(void **state)
{
    (void)state;
    fixture f;
    assert_int_equal(open_fixture(&f), GW_OK);
    f.inputs[1] = (gw_input){.text = "a b", .text_size = 3};
    assert_int_equal(embed(&f), GW_OK);
    long before = allocations;
    assert_true(before > 0);
    assert_int_equal(embed(&f), GW_OK);
    assert_int_equal(allocations, before);
    close_fixture(&f);
}

static void any_allocation_may_fail(void **state)
{
    (void)state;
    bool reached = true;
    for (long failing = 0; reached; failing++) {
        fixture f;
        allocations = 0;
        failing_allocation = failing;
        gw_status status = open_fixture(&f);
        f.inputs[4] = (gw_input){.text = "a b", .text_size = 3};
        if (status == GW_OK)
            status = embed(&f);
        failing_allocation = -1;
        reached = allocations > failing;
        assert_true(status == GW_OK || (reached && status == GW_NO_MEMORY));
        if (f.session)
            assert_int_equal(embed(&f), GW_OK);
        close_fixture(&f);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_session_outlives_cancels_and_failures),
        cmocka_unit_test(work_is_counted),
        cmocka_unit_test(outputs_must_have_room),
        cmocka_unit_test(a_warm_call_allocates_nothing),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, write_model, scratch_remove);
}
