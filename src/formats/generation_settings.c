/* From stored and passed options to a search's settings, with the checks that concern more than one option. */
#include "formats/generation_values.h"

#include <float.h>
#include <sys/random.h>
#include <time.h>

enum { DEFAULT_TOP_K = 50 };

/* Each option's value, borrowed from where it was found. */
typedef struct chosen {
    option_value values[OPTIONS];
    const char *files[OPTIONS]; /* NULL unless it is a stored one */
} chosen;

static gw_status choose(const gw_generation_options *stored, const gw_generation_options *passed, chosen *out,
                        gw_error *err)
{
    for (size_t i = 0; i < OPTIONS; i++) {
        out->files[i] = NULL;
        if (passed && passed->values[i].given) {
            out->values[i] = passed->values[i];
        } else if (stored && stored->values[i].given) {
            out->values[i] = stored->values[i];
            out->files[i] = stored->file;
        } else {
            const double neutral = i < IMPLEMENTED ? gw_option_rows[i].neutral : 0;
            out->values[i] = (option_value){.null = true, .number = i == TOP_K ? DEFAULT_TOP_K : neutral};
        }
        if (out->values[i].complaint)
            return GW_FAIL(err, GW_BAD_FILE, "%s: %s", out->files[i], out->values[i].complaint);
    }
    return GW_OK;
}

static gw_status check_support(const chosen *options, bool sampling, gw_error *err)
{
    for (size_t i = IMPLEMENTED; i < OPTIONS; i++)
        if (options->values[i].number != 0 && (sampling || gw_option_rows[i].kind == ABSENT))
            return GW_FAIL(err, GW_UNSUPPORTED,
                           "%s sets %s, which is not supported; pass it as null (None in Python) to go on without it",
                           options->files[i], gw_option_rows[i].name);
    for (size_t i = TEMPERATURE; i <= TOP_P && !sampling; i++) {
        const option_value *value = &options->values[i];
        /* Greedy search is what a temperature of 0 and a top_k of 1 ask for. */
        const bool fits = value->number == gw_option_rows[i].neutral || (i == TEMPERATURE && value->number == 0) ||
                          (i == TOP_K && (value->number == 1 || value->number == DEFAULT_TOP_K));
        if (!fits && !options->files[i])
            return GW_FAIL(err, GW_INVALID, "%s applies only to sampling; set do_sample too", gw_option_rows[i].name);
    }
    return GW_OK;
}

/* An id that only ends or suppresses may lie outside the vocabulary, where transformers too never meets it. */
static gw_status check_ids(const chosen *options, int32_t vocabulary, gw_error *err)
{
    static const option used[] = {BAD_WORDS_IDS, FORCED_BOS_TOKEN_ID, FORCED_EOS_TOKEN_ID};
    for (size_t i = 0; i < GW_COUNT(used); i++) {
        const option_value *value = &options->values[used[i]];
        for (size_t j = 0; j < value->id_count; j++)
            if (value->ids[j] >= vocabulary)
                return GW_FAIL(err, GW_INVALID, "%s holds the id %d, but the vocabulary has %d tokens",
                               gw_option_rows[used[i]].name, value->ids[j], vocabulary);
    }
    return GW_OK;
}

static gw_status check_mode(const gw_search_settings *settings, int32_t num_beams, gw_error *err)
{
    if (settings->sampling && num_beams > 1)
        return GW_FAIL(err, GW_UNSUPPORTED,
                       "do_sample is not supported with num_beams of %d; set num_beams to 1, or turn do_sample off",
                       num_beams);
    if (settings->sampling && settings->temperature < FLT_MIN)
        return GW_FAIL(err, GW_INVALID, "temperature must be above 0; for greedy search, turn do_sample off");
    if (settings->returned > settings->beams)
        return GW_FAIL(err, GW_INVALID,
                       "num_return_sequences is %d, but num_beams is %d; raise num_beams, or set do_sample",
                       settings->returned, num_beams);
    return GW_OK;
}

static uint64_t fresh_seed(void)
{
    uint64_t seed = 0;
    struct timespec now = {0};
    if (getrandom(&seed, sizeof seed, GRND_NONBLOCK) == sizeof seed)
        return seed;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

static gw_id_list ids_of(const option_value *value)
{
    return (gw_id_list){value->ids, value->id_count};
}

gw_status gw_generation_resolve(const gw_generation_options *stored, const gw_generation_options *passed,
                                int32_t vocabulary, gw_search_settings *out, gw_error *err)
{
    chosen options;
    GW_TRY(choose(stored, passed, &options, err));
    const option_value *values = options.values;
    const bool sampling = values[DO_SAMPLE].number != 0;
    *out = (gw_search_settings){
        .beams = (int32_t)values[sampling ? NUM_RETURN_SEQUENCES : NUM_BEAMS].number,
        .returned = (int32_t)values[NUM_RETURN_SEQUENCES].number,
        .sampling = sampling,
        .max_new_tokens = (int32_t)values[MAX_NEW_TOKENS].number,
        .max_length = (int32_t)values[MAX_LENGTH].number,
        .min_new_tokens = (int32_t)values[MIN_NEW_TOKENS].number,
        .min_length = (int32_t)values[MIN_LENGTH].number,
        .early_stopping = (gw_early_stopping)values[EARLY_STOPPING].number,
        .length_penalty = values[LENGTH_PENALTY].number,
        .repetition_penalty = values[REPETITION_PENALTY].number,
        .temperature = values[TEMPERATURE].number,
        .top_p = values[TOP_P].number,
        .top_k = (int32_t)values[TOP_K].number,
        .no_repeat_ngram_size = (int32_t)values[NO_REPEAT_NGRAM_SIZE].number,
        .seed = sampling && values[SEED].null ? fresh_seed() : values[SEED].bits,
        .eos = ids_of(&values[EOS_TOKEN_ID]),
        .forced_bos = ids_of(&values[FORCED_BOS_TOKEN_ID]),
        .forced_eos = ids_of(&values[FORCED_EOS_TOKEN_ID]),
        .suppressed = ids_of(&values[SUPPRESS_TOKENS]),
        .suppressed_at_first = ids_of(&values[BEGIN_SUPPRESS_TOKENS]),
        .bad_words = ids_of(&values[BAD_WORDS_IDS]),
        .decoder_start_token_id = (int32_t)values[DECODER_START_TOKEN_ID].number,
        .bos_token_id = (int32_t)values[BOS_TOKEN_ID].number,
    };
    GW_TRY(check_support(&options, sampling, err));
    GW_TRY(check_ids(&options, vocabulary, err));
    return check_mode(out, (int32_t)values[NUM_BEAMS].number, err);
}
