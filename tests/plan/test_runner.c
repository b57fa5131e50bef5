/* Buckets, the cache of plans and the memory that they share. */
#include "fixture.h"

#include <godwit/device.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 64 };

static gw_bucket bucket_for(int64_t sequences, int64_t tokens)
{
    gw_bucket bucket;
    assert_ok(gw_bucket_for(GW_LOGITS, sequences, tokens, &bucket, &last_error));
    return bucket;
}

static void buckets_are_fine(void **state)
{
    (void)state;
    static const int32_t capacities[][2] = {{1, 8},       {9, 16},      {17, 32},     {33, 48},     {49, 64},
                                            {65, 96},     {256, 256},   {257, 320},   {1025, 1088}, {2056, 2112},
                                            {4096, 4096}, {4097, 4352}, {8192, 8192}, {8193, 8704}};
    for (size_t i = 0; i < GW_COUNT(capacities); i++)
        assert_int_equal(bucket_for(1, capacities[i][0]).tokens, capacities[i][1]);
    for (int64_t tokens = 2048; tokens <= GW_MAX_BATCH_TOKENS; tokens += tokens / 37)
        assert_in_range(bucket_for(1, tokens).tokens, tokens, tokens + tokens / 16);
    assert_int_equal(bucket_for(5, 100).sequences, 8);
    assert_int_equal(bucket_for(33, 40).sequences, 48);
}

static void bucket_edges(fixture *f)
{
    static const int32_t lengths[] = {65, 1, 7, 8, 9, 16, 17, 48, 64, 129};
    int32_t ones[33];
    record_transformer(f, 1, WIDTH, 2, false);
    fixture_finish(f);
    for (size_t i = 0; i < GW_COUNT(lengths); i++) {
        gw_batch batch = random_batch(f, &lengths[i], 1);
        assert_matches_reference(f, GW_HIDDEN_STATES, &batch);
    }
    for (size_t i = 0; i < GW_COUNT(ones); i++)
        ones[i] = 1;
    for (int32_t sequences = 33; sequences >= 31; sequences--) {
        gw_batch batch = random_batch(f, ones, sequences);
        assert_matches_reference(f, GW_LOGITS, &batch);
    }
}

static void batches_on_and_beside_bucket_edges_are_right(void **state)
{
    (void)state;
    on_every_backend(bucket_edges);
}

static void neighbours(fixture *f)
{
    static const int32_t lengths[] = {31, 3, 70, 4, 12};
    record_transformer(f, 2, WIDTH, 2, false);
    fixture_finish(f);
    const gw_batch batch = random_batch(f, lengths, GW_COUNT(lengths));
    const float *together = run(f, GW_EMBEDDINGS, &batch);
    for (int32_t b = 0; b < batch.sequences; b++) {
        const int32_t offsets[] = {0, lengths[b]};
        gw_batch alone = {.sequences = 1, .offsets = offsets, .prompt_tokens = batch.prompt_tokens};
        for (int index = 0; index < GW_INDICES; index++)
            alone.indices[index] = batch.indices[index] ? batch.indices[index] + batch.offsets[b] : NULL;
        double want[WIDTH];
        for (int i = 0; i < WIDTH; i++)
            want[i] = together[b * WIDTH + i];
        assert_close(f, run(f, GW_EMBEDDINGS, &alone), want, WIDTH);
    }
    assert_memory_equal(run(f, GW_EMBEDDINGS, &batch), together, GW_COUNT(lengths) * WIDTH * sizeof *together);
}

static void a_sequence_gives_in_a_batch_what_it_gives_alone(void **state)
{
    (void)state;
    on_every_backend(neighbours);
}

/* Returns how many plans the run had to build. */
static int64_t run_even_batch(fixture *f, gw_output output, int32_t sequences, int32_t tokens)
{
    int32_t lengths[8];
    for (int32_t b = 0; b < sequences; b++)
        lengths[b] = tokens / sequences;
    const gw_batch batch = random_batch(f, lengths, sequences);
    const int64_t before = gw_runner_plans_built(f->runner);
    assert_matches_reference(f, output, &batch);
    return gw_runner_plans_built(f->runner) - before;
}

static void eviction(fixture *f)
{
    static const int32_t tokens[] = {128, 96, 64, 48, 32, 16, 8};
    record_transformer(f, 1, 8, 1, false);
    fixture_finish(f);
    /* 84 buckets, and one that is used all along. */
    assert_int_equal(run_even_batch(f, GW_LOGITS, 8, 160), 1);
    const int64_t bytes = gw_runner_activation_bytes(f->runner);
    for (size_t i = 0; i < GW_COUNT(tokens); i++) {
        for (int32_t sequences = 1; sequences <= 8; sequences *= 2)
            for (gw_output output = 0; output < GW_NEXT_TOKEN_LOGITS; output++)
                assert_int_equal(run_even_batch(f, output, sequences, tokens[i]), 1);
        assert_int_equal(run_even_batch(f, GW_LOGITS, 7, 140), 0);
    }
    assert_int_equal(run_even_batch(f, GW_EMBEDDINGS, 2, 32), 0);
    assert_int_equal(run_even_batch(f, GW_HIDDEN_STATES, 1, 128), 1);
    assert_int_equal(gw_runner_activation_bytes(f->runner), bytes);
}

static void the_least_recently_used_plan_is_evicted(void **state)
{
    (void)state;
    on_every_backend(eviction);
}

static void growth(fixture *f)
{
    record_transformer(f, 1, WIDTH, 2, false);
    fixture_finish(f);
    assert_int_equal(run_even_batch(f, GW_EMBEDDINGS, 1, 8), 1);
    const int64_t small = gw_runner_activation_bytes(f->runner);
    assert_int_equal(run_even_batch(f, GW_EMBEDDINGS, 8, 320), 1);
    const int64_t large = gw_runner_activation_bytes(f->runner);
    assert_true(large > small);
    assert_int_equal(run_even_batch(f, GW_EMBEDDINGS, 1, 8), 1);
    assert_int_equal(run_even_batch(f, GW_EMBEDDINGS, 8, 320), 0);
    assert_int_equal(gw_runner_activation_bytes(f->runner), large);
}

static void a_larger_batch_grows_the_arena_and_drops_the_plans(void **state)
{
    (void)state;
    on_every_backend(growth);
}

static void the_arena_holds_one_layer_however_many_there_are(void **state)
{
    (void)state;
    enum { TOKENS = 4096 };
    /* The vector GEMM would add a workspace, for x in FP32. */
    backend plain = cpu_backend(GW_F16, true);
    plain.device.cpu_level = GW_CPU_PLAIN;
    fixture f = fixture_open(plain, 1);
    record_transformer(&f, 12, WIDTH, 2, false);
    fixture_finish(&f);
    gw_plan *plan;
    assert_ok(gw_plan_create(f.graph, bucket_for(8, TOKENS), &plan, &last_error));
    /* Attention needs the residual, Q, K, V and its result. One more width allows for moments, inputs and gaps. */
    const int64_t value_bytes = (int64_t)TOKENS * WIDTH * gw_dtype_size(GW_F16);
    assert_in_range(plan->arena_bytes, 5 * value_bytes, 6 * value_bytes);
    gw_plan_destroy(plan);
    fixture_close(&f);
}

static void misuse(fixture *f)
{
    const int32_t length = 5;
    gw_graph_set_output(f->graph, GW_HIDDEN_STATES, random_lookup(f, WIDTH, GW_TOKEN_IDS));
    fixture_finish(f);
    const gw_batch abandoned = random_batch(f, &length, 1), batch = random_batch(f, &length, 1);
    assert_int_equal(gw_runner_collect(f->runner, NULL, &last_error), GW_INVALID);
    assert_int_equal(gw_runner_start(f->runner, GW_HIDDEN_STATES, &(gw_batch){0}, &last_error), GW_INVALID);
    assert_int_equal(gw_runner_start(f->runner, GW_LOGITS, &batch, &last_error), GW_INVALID);
    assert_reason_has("no logits");
    assert_ok(gw_runner_start(f->runner, GW_HIDDEN_STATES, &abandoned, &last_error));
    assert_matches_reference(f, GW_HIDDEN_STATES, &batch);
}

static void a_runner_survives_misuse(void **state)
{
    (void)state;
    on_every_backend(misuse);
}

enum { SHARED_TOKENS = 200 };

typedef struct worker {
    const gw_graph *graph;
    gw_batch batch;
    float out[SHARED_TOKENS * WIDTH];
    gw_status status;
    gw_error error;
} worker;

static void *run_own_runner(void *argument)
{
    worker *job = argument;
    gw_runner *runner;
    job->status = gw_runner_create(job->graph, &runner, &job->error);
    if (job->status == GW_OK)
        job->status = gw_runner_start(runner, GW_HIDDEN_STATES, &job->batch, &job->error);
    if (job->status == GW_OK)
        job->status = gw_runner_collect(runner, job->out, &job->error);
    gw_runner_destroy(runner);
    return NULL;
}

static worker *prepare_workers(fixture *f, size_t count)
{
    static const int32_t lengths[] = {SHARED_TOKENS - 70, 70};
    record_transformer(f, 2, WIDTH, 2, false);
    fixture_finish(f);
    const gw_batch batch = random_batch(f, lengths, GW_COUNT(lengths));
    worker *workers = gw_arena_alloc(&f->arena, count, sizeof *workers);
    for (size_t i = 0; i < count; i++) {
        workers[i].graph = f->graph;
        workers[i].batch = batch;
    }
    return workers;
}

static void assert_workers_agree(fixture *f, const worker *workers, size_t count)
{
    const float *want = run(f, GW_HIDDEN_STATES, &workers[0].batch);
    for (size_t i = 0; i < count; i++) {
        last_error = workers[i].error;
        assert_ok(workers[i].status);
        assert_memory_equal(workers[i].out, want, sizeof workers[i].out);
    }
}

static void sharing(fixture *f)
{
    pthread_t threads[3];
    worker *workers = prepare_workers(f, GW_COUNT(threads));
    for (size_t i = 0; i < GW_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_own_runner, &workers[i]), 0);
    for (size_t i = 0; i < GW_COUNT(threads); i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    assert_workers_agree(f, workers, GW_COUNT(threads));
}

static void threads_share_a_graph(void **state)
{
    (void)state;
    on_every_backend(sharing);
}

static void switches(fixture *f)
{
    static const char *const variables[] = {"GODWIT_PDL", "GODWIT_GRAPHS"};
    if (f->on.device.kind != GW_CUDA)
        return;
    worker *workers = prepare_workers(f, GW_COUNT(variables));
    for (size_t i = 0; i < GW_COUNT(variables); i++) {
        assert_int_equal(setenv(variables[i], "0", 1), 0);
        run_own_runner(&workers[i]);
        assert_int_equal(unsetenv(variables[i]), 0);
    }
    assert_workers_agree(f, workers, GW_COUNT(variables));
}

static void a_gpu_gives_the_same_bits_without_overlap_or_graphs(void **state)
{
    (void)state;
    if (gw_gpu_count(NULL) == 0)
        skip();
    on_every_backend(switches);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buckets_are_fine),
        cmocka_unit_test(batches_on_and_beside_bucket_edges_are_right),
        cmocka_unit_test(a_sequence_gives_in_a_batch_what_it_gives_alone),
        cmocka_unit_test(the_least_recently_used_plan_is_evicted),
        cmocka_unit_test(a_larger_batch_grows_the_arena_and_drops_the_plans),
        cmocka_unit_test(the_arena_holds_one_layer_however_many_there_are),
        cmocka_unit_test(a_runner_survives_misuse),
        cmocka_unit_test(threads_share_a_graph),
        cmocka_unit_test(a_gpu_gives_the_same_bits_without_overlap_or_graphs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
