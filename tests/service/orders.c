#include "orders.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_WORDS = 120, WORD_BYTES = 4 };

const service services[SERVICES] = {
    {"embed", BERT, EMBED}, {"classify", BERT, CLASSIFY}, {"rerank", BERT, RERANK}, {"greedy", GPT2, GREEDY},
    {"beams", GPT2, BEAMS}, {"sampling", GPT2, SAMPLING}, {"translate", T5, BEAMS}, {"transcribe", WHISPER, TRANSCRIBE},
};

typedef struct call {
    order order;
    outcome *out;
    int asked; /* whether to cancel */
    uint64_t noise[MOST_INPUTS];
    size_t samples_left[MOST_INPUTS];
} call;

static void note(outcome *out, double value)
{
    if (out->count < GW_COUNT(out->values))
        out->values[out->count++] = (float)value;
}

/* Searches are stopped after their start. Only a transcription asks before that; and a generation may ask only once, as
 * its search can end before the host looks. */
static int is_cancelled(void *user)
{
    call *c = user;
    return c->order.mishap == CANCELLED && (c->order.task != TRANSCRIBE || c->asked++ > 0);
}

static gw_input random_text(uint64_t *random, int longest, char *text)
{
    static const char *const words[] = {"a ", "b ", "c ", "d ", "A ", "\xC3\xA0 ", "b  "};
    char *end = text;
    for (uint32_t count = 1 + next_random(random) % (uint32_t)longest; count > 0; count--)
        end = stpcpy(end, words[next_random(random) % GW_COUNT(words)]);
    return (gw_input){.text = text, .text_size = (size_t)(end - text)};
}

static gw_status encode(const gw_model *model, gw_session *session, const gw_request *request, const call *c)
{
    outcome *out = c->out;
    gw_model_info info = {.size = sizeof info};
    gw_model_describe(model, &info);
    out->count = request->count * (size_t)(c->order.task == EMBED ? info.embedding_size : info.labels);
    if (c->order.task == RERANK)
        return gw_rerank(session, &(gw_input){.text = "ab", .text_size = 2}, request, out->values, out->count,
                         &out->err);
    return (c->order.task == EMBED ? gw_embed : gw_classify)(session, request, out->values, out->count, &out->err);
}

static gw_status set_options(gw_generation_options *options, order o, gw_error *err)
{
    GW_TRY(gw_generation_options_set(options, "max_new_tokens", o.seed % 2 ? "6" : "11", err));
    GW_TRY(gw_generation_options_set(options, "min_new_tokens", "3", err));
    GW_TRY(gw_generation_options_set(options, "bad_words_ids", "[[4, 5]]", err));
    GW_TRY(gw_generation_options_set(options, "no_repeat_ngram_size", "2", err));
    if (o.task == GREEDY)
        return GW_OK;
    GW_TRY(gw_generation_options_set(options, "num_return_sequences", "2", err));
    if (o.task == BEAMS)
        return gw_generation_options_set(options, "num_beams", "3", err);
    GW_TRY(gw_generation_options_set(options, "do_sample", "true", err));
    return gw_generation_options_set(options, "seed", "7", err);
}

/* Inputs take turns as their batch decides, so only the sum of what is told counts. */
static void count_token(void *user, size_t input, int32_t id, const char *text, size_t text_size)
{
    (void)text;
    ((call *)user)->out->values[input] += (float)id + (float)text_size;
}

static gw_status generate(gw_session *session, const gw_request *request, const call *c)
{
    outcome *out = c->out;
    gw_generation_options *options = NULL;
    gw_generated *generated = NULL;
    while (out->count < request->count)
        note(out, 0);
    gw_status status = gw_generation_options_create(&options, &out->err);
    if (status == GW_OK)
        status = set_options(options, c->order, &out->err);
    if (status == GW_OK)
        status = gw_generate(session, request, options, count_token, &generated, &out->err);
    gw_hypothesis found = {.size = sizeof found};
    for (size_t input = 0; input < request->count; input++) {
        for (int32_t rank = 0; gw_generated_get(generated, input, rank, &found); rank++) {
            note(out, found.score);
            note(out, (double)found.text_size);
            for (int32_t i = 0; i < found.id_count; i++)
                note(out, found.ids[i]);
        }
    }
    gw_generated_destroy(generated);
    gw_generation_options_destroy(options);
    return status;
}

static gw_status read_noise(void *user, size_t recording, float *samples, size_t capacity, size_t *count, gw_error *err)
{
    (void)err;
    call *c = user;
    *count = (size_t)gw_min((int64_t)capacity, (int64_t)c->samples_left[recording]);
    c->samples_left[recording] -= *count;
    for (size_t i = 0; i < *count; i++)
        samples[i] = (float)next_random(&c->noise[recording]) * 0x1p-31F - 0.5F;
    return GW_OK;
}

static void note_segment(void *user, const gw_segment *segment)
{
    outcome *out = ((call *)user)->out;
    note(out, (double)segment->recording);
    note(out, segment->end);
    note(out, segment->avg_logprob);
    for (size_t i = 0; i < segment->token_count; i++)
        note(out, segment->tokens[i]);
    for (size_t i = 0; i < segment->word_count; i++)
        note(out, segment->words[i].probability);
}

static gw_status transcribe(gw_session *session, call *c)
{
    static const double temperatures[] = {0, 0.5};
    static const int32_t suppressed[] = {'a'}, unknown[] = {1 << 20};
    gw_transcribe_options options;
    gw_transcribe_options_init(&options, sizeof options);
    options.temperature = temperatures;
    options.temperature_count = GW_COUNT(temperatures);
    options.suppress_tokens = c->order.mishap == BAD_ID ? unknown : suppressed;
    options.initial_prompt = "ab";
    options.beam_size = 2;
    options.sample_len = 5;
    options.word_timestamps = 1;
    options.skip_silence = 0;
    options.batch_size = 4;
    for (int i = 0; i < c->order.inputs; i++) {
        c->noise[i] = c->order.seed + (uint64_t)i;
        c->samples_left[i] = GW_SAMPLE_RATE / 25 + next_random(&c->noise[i]) % (GW_SAMPLE_RATE / 25);
    }
    const gw_transcribe_request request = {.size = sizeof request,
                                           .count = (size_t)c->order.inputs,
                                           .read = read_noise,
                                           .segment = note_segment,
                                           .cancel = is_cancelled,
                                           .user = c};
    return gw_transcribe(session, &request, &options, &c->out->err);
}

gw_status serve(const gw_model *model, gw_session *session, order o, outcome *out)
{
    static const int32_t bad_ids[] = {2, 1 << 20};
    call c = {.order = o, .out = out};
    out->count = 0;
    out->err.reason[0] = '\0';
    if (o.task == TRANSCRIBE)
        return transcribe(session, &c);
    char texts[MOST_INPUTS][MOST_WORDS * WORD_BYTES];
    gw_input inputs[MOST_INPUTS];
    uint64_t random = o.seed;
    for (int i = 0; i < o.inputs; i++)
        inputs[i] = random_text(&random, o.longest, texts[i]);
    if (o.mishap == BAD_ID && o.inputs > 0 && o.inputs <= MOST_INPUTS)
        inputs[o.inputs - 1] = (gw_input){.ids = bad_ids, .id_count = GW_COUNT(bad_ids)};
    const gw_request request = {
        .size = sizeof request, .inputs = inputs, .count = (size_t)o.inputs, .cancel = is_cancelled, .user = &c};
    return o.task < GREEDY ? encode(model, session, &request, &c) : generate(session, &request, &c);
}

bool agree(const outcome *a, const outcome *b, float tolerance)
{
    bool close = a->count == b->count;
    for (size_t i = 0; close && i < a->count; i++)
        close = fabsf(a->values[i] - b->values[i]) <= tolerance;
    return close;
}

gw_status open_model(model_kind kind, const char *device, gw_dtype dtype, int threads, gw_model **out, gw_error *err)
{
    const gw_model_desc desc = {
        .size = sizeof desc, .device = device, .dtype = dtype, .threads = threads, .tactic_file = ""};
    return gw_model_open(folder_of(kind), &desc, out, err);
}

gw_session_stats stats_of(const gw_session *session)
{
    gw_session_stats stats = {.size = sizeof stats};
    gw_session_describe(session, &stats);
    return stats;
}

const setting *setting_of(void **state)
{
    const setting *s = *state;
    if (strcmp(s->device, "cuda") == 0 && gw_gpu_count(NULL) == 0)
        skip();
    (void)folder_of(s->service->model);
    return s;
}

int run_service_tests(int argc, char **argv, const struct CMUnitTest *each, size_t each_count,
                      const struct CMUnitTest *others, size_t other_count)
{
    enum { MOST_TESTS = 128 };
    static const char *const devices[] = {"cpu", "cuda"};
    static setting settings[MOST_TESTS];
    static char names[MOST_TESTS][96];
    static struct CMUnitTest tests[MOST_TESTS];
    const size_t a_device = each_count * SERVICES + other_count;
    for (size_t i = 0; i < GW_COUNT(devices) * a_device; i++) {
        const size_t place = i % a_device;
        const bool varies = place < each_count * SERVICES;
        settings[i] = (setting){&services[varies ? place % SERVICES : 0], devices[i / a_device]};
        tests[i] = varies ? each[place / SERVICES] : others[place - each_count * SERVICES];
        (void)snprintf(names[i], sizeof names[i], "%s %s%son %s", tests[i].name,
                       varies ? settings[i].service->name : "", varies ? " " : "", settings[i].device);
        tests[i].name = names[i];
        tests[i].initial_state = &settings[i];
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests(argv[0], tests, GW_COUNT(devices) * a_device, scratch_create, scratch_remove);
}
