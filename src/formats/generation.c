#include "formats/generation.h"

#include "formats/config.h"
#include "formats/file.h"
#include "formats/generation_values.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

const option_row gw_option_rows[] = {
    [MAX_NEW_TOKENS] = {"max_new_tokens", WHOLE, -1, 1, INT32_MAX},
    [MAX_LENGTH] = {"max_length", WHOLE, -1, 1, INT32_MAX},
    [MIN_NEW_TOKENS] = {"min_new_tokens", WHOLE, -1, 0, INT32_MAX},
    [MIN_LENGTH] = {"min_length", WHOLE, -1, 0, INT32_MAX},
    [NUM_BEAMS] = {"num_beams", WHOLE, 1, 1, GW_MAX_BEAMS},
    [NUM_RETURN_SEQUENCES] = {"num_return_sequences", WHOLE, 1, 1, GW_MAX_BEAMS},
    [LENGTH_PENALTY] = {"length_penalty", NUMBER, 1, -100, 100},
    [EARLY_STOPPING] = {"early_stopping", STOPPING, GW_STOP_UNLIKELY, 0, 0},
    [DO_SAMPLE] = {"do_sample", FLAG, 0, 0, 0},
    [TEMPERATURE] = {"temperature", NUMBER, 1, 0, 1e30},
    [TOP_K] = {"top_k", WHOLE, 0, 0, INT32_MAX},
    [TOP_P] = {"top_p", NUMBER, 1, 0, 1},
    [SEED] = {"seed", BITS, 0, 0, 0},
    [REPETITION_PENALTY] = {"repetition_penalty", NUMBER, 1, 1e-6, 1e30},
    [NO_REPEAT_NGRAM_SIZE] = {"no_repeat_ngram_size", WHOLE, 0, 0, INT32_MAX},
    [BAD_WORDS_IDS] = {"bad_words_ids", WORDS, 0, 0, 0},
    [SUPPRESS_TOKENS] = {"suppress_tokens", IDS, 0, 0, 0},
    [BEGIN_SUPPRESS_TOKENS] = {"begin_suppress_tokens", IDS, 0, 0, 0},
    [FORCED_BOS_TOKEN_ID] = {"forced_bos_token_id", IDS, 0, 0, 0},
    [FORCED_EOS_TOKEN_ID] = {"forced_eos_token_id", IDS, 0, 0, 0},
    [EOS_TOKEN_ID] = {"eos_token_id", IDS, 0, 0, 0},
    [BOS_TOKEN_ID] = {"bos_token_id", WHOLE, -1, 0, INT32_MAX},
    [DECODER_START_TOKEN_ID] = {"decoder_start_token_id", WHOLE, -1, 0, INT32_MAX},
#define ROW(name, kind, neutral) {name, kind, neutral, 0, 0}
    ROW("assistant_early_exit", ABSENT, NAN),
    ROW("constraints", ABSENT, NAN),
    ROW("diversity_penalty", ABSENT, 0),
    ROW("dola_layers", ABSENT, NAN),
    ROW("encoder_no_repeat_ngram_size", ABSENT, 0),
    ROW("encoder_repetition_penalty", ABSENT, 1),
    ROW("exponential_decay_length_penalty", ABSENT, NAN),
    ROW("force_words_ids", ABSENT, NAN),
    ROW("forced_decoder_ids", ABSENT, NAN),
    ROW("guidance_scale", ABSENT, 1),
    ROW("max_time", ABSENT, NAN),
    ROW("num_beam_groups", ABSENT, 1),
    ROW("penalty_alpha", ABSENT, 0),
    ROW("prompt_lookup_num_tokens", ABSENT, NAN),
    ROW("remove_invalid_values", ABSENT, NAN),
    ROW("renormalize_logits", ABSENT, NAN),
    ROW("sequence_bias", ABSENT, NAN),
    ROW("stop_strings", ABSENT, NAN),
    ROW("token_healing", ABSENT, NAN),
    ROW("use_mtp", ABSENT, NAN),
    ROW("watermarking_config", ABSENT, NAN),
    ROW("epsilon_cutoff", ABSENT_SAMPLING, 0),
    ROW("eta_cutoff", ABSENT_SAMPLING, 0),
    ROW("min_p", ABSENT_SAMPLING, 0),
    ROW("top_h", ABSENT_SAMPLING, NAN),
    ROW("typical_p", ABSENT_SAMPLING, 1),
    ROW("pad_token_id", IRRELEVANT, NAN),
    ROW("use_cache", IRRELEVANT, NAN),
#undef ROW
};
_Static_assert(GW_COUNT(gw_option_rows) == OPTIONS, "OPTIONS counts the rows");

/* These ask transformers for more outputs or another way of running. A folder may hold them; a caller may not. */
static const char *const foreign[] = {"cache_config",      "cache_implementation", "compile_config",
                                      "disable_compile",   "low_memory",           "max_cache_len",
                                      "output_attentions", "output_hidden_states", "output_logits",
                                      "output_scores",     "prefill_chunk_size",   "return_dict_in_generate"};

static void release(option_value *value)
{
    gw_free(value->ids);
    gw_free(value->complaint);
}

gw_status gw_generation_options_create(gw_generation_options **out, gw_error *err)
{
    if (!out)
        return GW_FAIL(err, GW_INVALID, "out is NULL");
    *out = gw_alloc(1, sizeof **out);
    return *out ? GW_OK : GW_OUT_OF_MEMORY(err);
}

void gw_generation_options_destroy(gw_generation_options *options)
{
    for (size_t i = 0; options && i < OPTIONS; i++)
        release(&options->values[i]);
    gw_free(options);
}

const char *gw_generation_option_name(int32_t index)
{
    return index >= 0 && index < IMPLEMENTED ? gw_option_rows[index].name : NULL;
}

static bool is_number(const json_object *json)
{
    return json_object_is_type(json, json_type_int) || json_object_is_type(json, json_type_double);
}

static bool has_effect(const json_object *json, double neutral)
{
    if (is_number(json))
        return json_object_get_double(json) != neutral;
    if (json_object_is_type(json, json_type_array))
        return json_object_array_length(json) > 0;
    return json && (!json_object_is_type(json, json_type_boolean) || json_object_get_boolean(json));
}

static gw_status append(option_value *value, int32_t id, gw_error *err)
{
    if (!gw_reserve(&value->ids, &value->id_capacity, value->id_count + 1, sizeof *value->ids))
        return GW_OUT_OF_MEMORY(err);
    value->ids[value->id_count++] = id;
    return GW_OK;
}

/* These give GW_INVALID with no reason: the caller knows what the option needs. */
static gw_status read_id(const json_object *json, option_value *value, gw_error *err)
{
    const int64_t id = json_object_is_type(json, json_type_int) ? json_object_get_int64(json) : -1;
    return id >= 0 && id <= INT32_MAX ? append(value, (int32_t)id, err) : GW_INVALID;
}

static gw_status read_ids(const json_object *json, option_value *value, gw_error *err)
{
    if (!json_object_is_type(json, json_type_array))
        return read_id(json, value, err);
    for (size_t i = 0; i < json_object_array_length(json); i++)
        GW_TRY(read_id(json_object_array_get_idx(json, i), value, err));
    return GW_OK;
}

static gw_status read_words(const json_object *json, option_value *value, gw_error *err)
{
    if (!json_object_is_type(json, json_type_array))
        return GW_INVALID;
    for (size_t i = 0; i < json_object_array_length(json); i++) {
        const json_object *word = json_object_array_get_idx(json, i);
        if (!json_object_is_type(word, json_type_array) || json_object_array_length(word) == 0)
            return GW_INVALID;
        GW_TRY(read_ids(word, value, err));
        GW_TRY(append(value, -1, err));
    }
    return GW_OK;
}

static bool read_scalar(const option_row *row, json_object *json, option_value *value)
{
    const bool is_whole = json_object_is_type(json, json_type_int);
    if (row->kind == STOPPING && json_object_is_type(json, json_type_string)) {
        value->number = GW_STOP_NEVER;
        return strcmp(json_object_get_string(json), "never") == 0;
    }
    if (row->kind == FLAG || row->kind == STOPPING) {
        value->number = json_object_get_boolean(json); /* 1 is also GW_STOP_WHEN_FULL */
        return json_object_is_type(json, json_type_boolean);
    }
    if (row->kind == BITS) {
        value->bits = json_object_get_uint64(json);
        return is_whole && json_object_get_int64(json) >= 0;
    }
    value->number = is_number(json) ? json_object_get_double(json) : NAN;
    return (is_whole || row->kind == NUMBER) && value->number >= row->lowest && value->number <= row->highest;
}

static gw_status refuse_value(const option_row *row, const char *text, gw_error *err)
{
    static const char *const needs[] = {
        [WHOLE] = "a whole number",
        [NUMBER] = "a number",
        [FLAG] = "true or false",
        [STOPPING] = "true, false or \"never\"",
        [BITS] = "a whole number from 0 to 2^64 - 1",
        [IDS] = "a token id or a list of them",
        [WORDS] = "a list of lists of token ids, none of them empty",
    };
    char range[64] = "";
    if (row->kind == WHOLE || row->kind == NUMBER)
        (void)snprintf(range, sizeof range, " from %.10g to %.10g", row->lowest, row->highest);
    return GW_FAIL(err, GW_INVALID, "%s is %.80s, but must be %s%s", row->name, text && *text ? text : "empty",
                   needs[row->kind], range);
}

/* Release *value whatever the status. */
static gw_status read_value(const option_row *row, json_object *json, option_value *value, gw_error *err)
{
    *value = (option_value){.given = true, .null = !json, .number = row->neutral};
    gw_status status = GW_OK;
    if (row->kind >= ABSENT)
        value->number = row->kind != IRRELEVANT && has_effect(json, row->neutral);
    else if (json && row->kind == IDS)
        status = read_ids(json, value, err);
    else if (json && row->kind == WORDS)
        status = read_words(json, value, err);
    else if (json && !read_scalar(row, json, value))
        status = GW_INVALID;
    return status == GW_INVALID ? refuse_value(row, json_object_to_json_string(json), err) : status;
}

/* The text as the one item of a list. What is not JSON is taken as a string, and refused as any wrong value is. */
static gw_status parse_value(const char *text, json_object **list, gw_error *err)
{
    const size_t size = strlen(text) + 3;
    char *bracketed = gw_alloc(size, 1);
    if (!bracketed)
        return GW_OUT_OF_MEMORY(err);
    (void)snprintf(bracketed, size, "[%s]", text);
    gw_status status = gw_json_parse(bracketed, size - 1, NULL, json_type_array, list, err);
    gw_free(bracketed);
    if (status == GW_NO_MEMORY || (status == GW_OK && json_object_array_length(*list) == 1))
        return status;
    json_object_put(*list);
    *list = json_object_new_array();
    json_object *string = json_object_new_string(text);
    if (*list && string && json_object_array_add(*list, string) == 0)
        return GW_OK;
    json_object_put(string);
    return GW_OUT_OF_MEMORY(err);
}

static gw_status set_value(gw_generation_options *options, const char *name, json_object *json, gw_error *err)
{
    for (size_t i = 0; i < GW_COUNT(foreign); i++)
        if (strcmp(name, foreign[i]) == 0)
            return has_effect(json, NAN) ? GW_FAIL(err, GW_UNSUPPORTED, "the option %s is not supported", name) : GW_OK;
    size_t index = 0;
    while (index < OPTIONS && strcmp(name, gw_option_rows[index].name) != 0)
        index++;
    if (index == OPTIONS)
        return GW_FAIL(err, GW_INVALID, "%.80s is not an option of generation", name);

    option_value value;
    gw_status status = read_value(&gw_option_rows[index], json, &value, err);
    if (status == GW_OK && gw_option_rows[index].kind >= ABSENT && value.number != 0)
        status = GW_FAIL(err, GW_UNSUPPORTED, "the option %s is not supported", name);
    release(status == GW_OK ? &options->values[index] : &value);
    if (status == GW_OK)
        options->values[index] = value;
    return status;
}

/* json-c reads any larger number as UINT64_MAX, which would make all such seeds one. */
static bool is_clamped_seed(const char *name, const char *text, const json_object *json)
{
    return strcmp(name, gw_option_rows[SEED].name) == 0 && json_object_get_uint64(json) == UINT64_MAX &&
           strcmp(text + strspn(text, " "), "18446744073709551615") != 0;
}

gw_status gw_generation_options_set(gw_generation_options *options, const char *name, const char *value, gw_error *err)
{
    if (!options || !name || !value)
        return GW_FAIL(err, GW_INVALID, "options, name and value may not be NULL");
    json_object *list = NULL;
    gw_status status = parse_value(value, &list, err);
    if (status == GW_OK && is_clamped_seed(name, value, json_object_array_get_idx(list, 0)))
        status = refuse_value(&gw_option_rows[SEED], value, err);
    if (status == GW_OK)
        status = set_value(options, name, json_object_array_get_idx(list, 0), err);
    json_object_put(list);
    return status;
}

static gw_status store(gw_generation_options *options, size_t index, json_object *json, gw_error *err)
{
    gw_error complaint;
    option_value *value = &options->values[index];
    release(value);
    gw_status status = read_value(&gw_option_rows[index], json, value, &complaint);
    if (status == GW_INVALID)
        value->complaint = gw_strdup(complaint.reason);
    return status == GW_OK || value->complaint ? GW_OK : GW_OUT_OF_MEMORY(err);
}

static gw_status read_stored(json_object *root, void *context, gw_error *err)
{
    for (size_t i = 0; i < OPTIONS; i++)
        if (i != SEED && gw_json_member(root, gw_option_rows[i].name))
            GW_TRY(store(context, i, gw_json_member(root, gw_option_rows[i].name), err));
    /* How early BART checkpoints force their first token. */
    const gw_generation_options *options = context;
    const bool from_model = strcmp(options->file, "config.json") == 0 ||
                            json_object_get_boolean(gw_json_member(root, "_from_model_config"));
    if (from_model && json_object_get_boolean(gw_json_member(root, "force_bos_token_to_be_generated")))
        return store(context, FORCED_BOS_TOKEN_ID, gw_json_member(root, "bos_token_id"), err);
    return GW_OK;
}

gw_status gw_generation_read(const char *dir, gw_generation_options **out, gw_error *err)
{
    GW_TRY(gw_generation_options_create(out, err));
    (*out)->file = gw_folder_has(dir, "generation_config.json") ? "generation_config.json" : "config.json";
    gw_status status = gw_config_read(dir, (*out)->file, GW_OPTIONAL, read_stored, *out, err);
    if (status != GW_OK) {
        gw_generation_options_destroy(*out);
        *out = NULL;
    }
    return status;
}
