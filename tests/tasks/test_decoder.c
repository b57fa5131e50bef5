/* What only a C caller of generation meets: callbacks, capacities, statistics and memory. pytest checks the tokens. */
#include "support.h"

#include <godwit/godwit.h>

enum { PROMPTS = 5, STEPS = 4, BATCH_TOKENS = 8 };

static int write_model(void **state)
{
#define ATTENTION(name) name ".q_proj", name ".k_proj", name ".v_proj", name ".out_proj", name "_layer_norm"
#define STACK(name)                                                                                                    \
    name ".embed_positions", name ".layernorm_embedding", ATTENTION(name ".layers.0.self_attn"), name ".layers.0.fc1", \
        name ".layers.0.fc2", name ".layers.0.final_layer_norm"
    static const char *const layers[] = {"shared", STACK("encoder"), STACK("decoder"),
                                         ATTENTION("decoder.layers.0.encoder_attn")};
    if (scratch_create(state) != 0)
        return 1;
    write_square_weights(layers, GW_COUNT(layers));
    scratch_write_text("config.json", "{\"model_type\":\"bart\",\"d_model\":8,\"vocab_size\":8,"
                                      "\"max_position_embeddings\":6,\"encoder_layers\":1,\"decoder_layers\":1,"
                                      "\"encoder_attention_heads\":2,\"decoder_attention_heads\":2,"
                                      "\"encoder_ffn_dim\":8,\"decoder_ffn_dim\":8}");
    scratch_write_text("generation_config.json", "{\"decoder_start_token_id\":2,\"max_new_tokens\":4}");
    scratch_write_text("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nx\ny\nz\n");
    scratch_write_text("tokenizer_config.json", "{\"tokenizer_class\":\"BertTokenizer\"}");
    return 0;
}

/* Two prompts make a batch. */
typedef struct caller {
    gw_model *model;
    gw_session *session;
    gw_input prompts[PROMPTS];
    gw_generated *generated;
    gw_error err;
    int64_t done, tokens, stop_at_token;
} caller;

static gw_status open_caller(caller *c)
{
    *c = (caller){.stop_at_token = -1};
    for (int i = 0; i < PROMPTS; i++)
        c->prompts[i] = (gw_input){.text = i % 2 ? "x" : "z", .text_size = 1};
    const gw_model_desc on_cpu = {.size = sizeof on_cpu, .device = "cpu", .threads = 1};
    const gw_session_desc small = {.size = sizeof small, .max_batch_tokens = BATCH_TOKENS};
    GW_TRY(gw_model_open(scratch_dir(), &on_cpu, &c->model, &c->err));
    return gw_session_create(c->model, &small, &c->session, &c->err);
}

static void close_caller(caller *c)
{
    gw_generated_destroy(c->generated);
    gw_session_destroy(c->session);
    gw_model_close(c->model);
}

static void count_token(void *user, size_t input, int32_t id, const char *text, size_t text_size)
{
    caller *c = user;
    float logits[WIDTH];
    assert_true(input < PROMPTS && strlen(text) == text_size);
    assert_int_equal(gw_logits(c->session, &id, 1, &id, 1, logits, WIDTH, NULL), GW_INVALID);
    c->tokens++;
}

static void note_done(void *user, int64_t done, int64_t total)
{
    assert_int_equal(total, PROMPTS);
    ((caller *)user)->done = done;
}

static int has_enough(void *user)
{
    const caller *c = user;
    return c->tokens == c->stop_at_token;
}

static gw_status generate(caller *c)
{
    gw_request request;
    gw_request_init(&request, sizeof request);
    request.inputs = c->prompts;
    request.count = PROMPTS;
    request.progress = note_done;
    request.cancel = has_enough;
    request.user = c;
    c->done = c->tokens = 0;
    gw_generated_destroy(c->generated);
    return gw_generate(c->session, &request, NULL, count_token, &c->generated, &c->err);
}

static void tokens_steps_and_inputs_are_counted(void **state)
{
    (void)state;
    caller c;
    gw_session_stats stats = {.size = sizeof stats};
    gw_hypothesis found = {.size = sizeof found};
    assert_int_equal(open_caller(&c), GW_OK);
    assert_int_equal(generate(&c), GW_OK);
    gw_session_describe(c.session, &stats);
    assert_true(c.done == PROMPTS && stats.inputs == PROMPTS && stats.batches == 3);
    assert_int_equal(stats.steps, 3 * STEPS);
    assert_int_equal(stats.generated_tokens, PROMPTS * STEPS);
    assert_int_equal(c.tokens, PROMPTS * STEPS);
    assert_true(gw_generated_get(c.generated, PROMPTS - 1, 0, &found));
    assert_true(found.id_count == STEPS && found.finish_reason == GW_FINISH_LENGTH && found.text);
    assert_false(gw_generated_get(c.generated, 0, 1, &found) || gw_generated_get(c.generated, PROMPTS, 0, &found));
    close_caller(&c);
}

static void a_search_can_be_cancelled_halfway(void **state)
{
    (void)state;
    caller c;
    assert_int_equal(open_caller(&c), GW_OK);
    c.stop_at_token = 2 * STEPS + 2;
    assert_int_equal(generate(&c), GW_CANCELLED);
    assert_true(!c.generated && c.done == 2 && c.tokens == c.stop_at_token);
    c.stop_at_token = -1;
    assert_int_equal(generate(&c), GW_OK);
    close_caller(&c);
}

static void logits_must_have_room(void **state)
{
    (void)state;
    caller c;
    const int32_t ids[] = {2, 5};
    float logits[2 * WIDTH];
    assert_int_equal(open_caller(&c), GW_OK);
    assert_int_equal(gw_logits(c.session, ids, 1, ids, 2, logits, GW_COUNT(logits) - 1, &c.err), GW_INVALID);
    assert_reason(&c.err, "room for 15 floats");
    assert_int_equal(gw_logits(c.session, ids, 1, ids, 2, NULL, SIZE_MAX, NULL), GW_INVALID);
    assert_int_equal(gw_logits(NULL, ids, 1, ids, 2, logits, GW_COUNT(logits), NULL), GW_INVALID);
    assert_int_equal(gw_logits(c.session, ids, 1, ids, 2, logits, GW_COUNT(logits), NULL), GW_OK);
    close_caller(&c);
}

static void generation_survives_any_failed_allocation(void **state)
{
    (void)state;
    for (long failing = 0, reached = 1; reached > failing; failing++) {
        caller c;
        allocations = 0;
        failing_allocation = failing;
        gw_status status = open_caller(&c);
        status = status == GW_OK ? generate(&c) : status;
        reached = allocations + 1;
        failing_allocation = -1;
        assert_true(status == GW_OK || status == GW_NO_MEMORY);
        assert_true(!c.session || generate(&c) == GW_OK);
        close_caller(&c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_steps_and_inputs_are_counted),
        cmocka_unit_test(a_search_can_be_cancelled_halfway),
        cmocka_unit_test(logits_must_have_room),
        cmocka_unit_test(generation_survives_any_failed_allocation),
    };
    return cmocka_run_group_tests(tests, write_model, scratch_remove);
}
