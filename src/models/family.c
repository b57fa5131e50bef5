#include "models/family.h"

#include "formats/file.h"
#include "formats/quantization_config.h"
#include "models/speech.h"

#include <stdio.h>
#include <string.h>

enum { LABEL_BYTES = 24 };

static const gw_family *const families[] = {&gw_bert, &gw_distilbert, &gw_roberta, &gw_xlm_roberta, &gw_camembert,
                                            &gw_gpt2, &gw_t5,         &gw_bart,    &gw_whisper};

static gw_status find_family(const json_object *config, const gw_family **out, gw_error *err)
{
    const char *model_type = "";
    char known[256] = "";
    GW_TRY(gw_json_get_string(config, "model_type", GW_REQUIRED, &model_type, err));
    for (size_t i = 0; i < GW_COUNT(families); i++) {
        *out = families[i];
        if (strcmp(model_type, families[i]->model_type) == 0)
            return GW_OK;
        size_t length = strlen(known);
        (void)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", families[i]->model_type);
    }
    return GW_FAIL(err, GW_UNSUPPORTED, "\"model_type\" is \"%s\", and Godwit runs only these: %s", model_type, known);
}

gw_status gw_config_size(const json_object *config, const char *key, int32_t usual, int32_t highest, int32_t *out,
                         gw_error *err)
{
    *out = usual;
    return gw_json_get_int32(config, key, GW_OPTIONAL, 1, highest, out, err);
}

gw_status gw_config_aliases(const json_object *config, int32_t *layers, int32_t *width, int32_t *heads, gw_error *err)
{
    GW_TRY(gw_config_size(config, "num_hidden_layers", *layers, GW_MAX_LAYERS, layers, err));
    GW_TRY(gw_config_size(config, "hidden_size", *width, GW_MAX_WIDTH, width, err));
    return gw_config_size(config, "num_attention_heads", *heads, GW_MAX_HEADS, heads, err);
}

gw_status gw_config_epsilon(const json_object *config, const char *key, double usual, float *out, gw_error *err)
{
    double epsilon = usual;
    GW_TRY(gw_json_get_number(config, key, GW_OPTIONAL, &epsilon, err));
    if (!(epsilon >= 0 && epsilon <= 1))
        return GW_FAIL(err, GW_BAD_FILE, "\"%s\" is %g, and must be from 0 to 1", key, epsilon);
    *out = (float)epsilon;
    return GW_OK;
}

gw_status gw_config_divides(const char *width_key, int32_t width, const char *heads_key, int32_t heads, gw_error *err)
{
    if (width % heads == 0)
        return GW_OK;
    return GW_FAIL(err, GW_BAD_FILE, "\"%s\" (%d) is not a multiple of \"%s\" (%d)", width_key, width, heads_key,
                   heads);
}

gw_status gw_config_generator(const json_object *config, gw_architecture *out, gw_error *err)
{
    const char *name = out->class_name ? out->class_name : "";
    if ((strstr(name, "For") && !strstr(name, "ForConditionalGeneration")) || strstr(name, "EncoderModel"))
        return GW_FAIL(err, GW_UNSUPPORTED, "\"architectures\" names %s, and Godwit runs %s only to generate text",
                       name, out->family->model_type);
    bool tied = true;
    GW_TRY(gw_json_get_bool(config, "tie_word_embeddings", GW_OPTIONAL, &tied, err));
    out->untied = !tied;
    out->generates = true;
    return gw_json_get_int32(config, "vocab_size", GW_REQUIRED, 1, GW_MAX_TABLE_ROWS, &out->vocabulary_size, err);
}

gw_status gw_activation_named(const char *key, const char *name, gw_activation *out, gw_error *err)
{
    static const struct {
        const char *name;
        gw_activation activation;
    } activations[] = {
        {"gelu", GW_GELU},
        {"gelu_python", GW_GELU},
        {"gelu_new", GW_GELU_TANH},
        {"gelu_fast", GW_GELU_TANH},
        {"gelu_accurate", GW_GELU_TANH},
        {"gelu_pytorch_tanh", GW_GELU_TANH},
        {"gelu_python_tanh", GW_GELU_TANH},
        {"relu", GW_RELU},
        {"silu", GW_SILU},
        {"swish", GW_SILU},
        {"tanh", GW_TANH},
        {"sigmoid", GW_SIGMOID},
        {"linear", GW_IDENTITY},
    };
    for (size_t i = 0; i < GW_COUNT(activations); i++) {
        if (strcmp(name, activations[i].name) == 0) {
            *out = activations[i].activation;
            return GW_OK;
        }
    }
    return GW_FAIL(err, GW_UNSUPPORTED, "\"%s\" is \"%s\", an activation that Godwit does not have", key, name);
}

gw_status gw_config_activation(const json_object *config, const char *key, gw_activation *out, gw_error *err)
{
    const char *name = NULL;
    GW_TRY(gw_json_get_string(config, key, GW_OPTIONAL, &name, err));
    return name ? gw_activation_named(key, name, out, err) : GW_OK;
}

gw_status gw_number_labels(gw_architecture *architecture, int32_t count, gw_error *err)
{
    const char **names = (const char **)gw_arena_alloc(&architecture->strings, (size_t)count, sizeof *names);
    char *texts = gw_arena_alloc(&architecture->strings, (size_t)count, LABEL_BYTES);
    if (!names || !texts)
        return GW_OUT_OF_MEMORY(err);
    for (int32_t i = 0; i < count; i++, texts += LABEL_BYTES) {
        (void)snprintf(texts, LABEL_BYTES, "LABEL_%d", i);
        names[i] = texts;
    }
    architecture->labels = count;
    architecture->label_names = names;
    return GW_OK;
}

static gw_status read_labels(const json_object *config, gw_architecture *out, gw_error *err)
{
    json_object *names = NULL;
    int32_t count = 2;
    GW_TRY(gw_json_get(config, "id2label", GW_OPTIONAL, json_type_object, &names, err));
    GW_TRY(gw_json_get_int32(config, "num_labels", GW_OPTIONAL, 0, GW_MAX_LABELS, &count, err));
    GW_TRY(gw_number_labels(out, names ? json_object_object_length(names) : count, err));
    for (int32_t i = 0; names && i < out->labels; i++) {
        char key[LABEL_BYTES];
        (void)snprintf(key, sizeof key, "%d", i);
        /* Some models have numbers as their labels' names. */
        json_object *name = gw_json_member(names, key);
        const char *text = name ? json_object_get_string(name) : out->label_names[i];
        out->label_names[i] = text ? gw_arena_copy(&out->strings, text, strlen(text)) : NULL;
        if (!out->label_names[i])
            return GW_OUT_OF_MEMORY(err);
    }
    const char *problem_type = "";
    GW_TRY(gw_json_get_string(config, "problem_type", GW_OPTIONAL, &problem_type, err));
    out->multi_label = strcmp(problem_type, "multi_label_classification") == 0;
    return GW_OK;
}

static gw_status read_class_name(const json_object *config, gw_architecture *out, gw_error *err)
{
    json_object *classes = NULL;
    GW_TRY(gw_json_get(config, "architectures", GW_OPTIONAL, json_type_array, &classes, err));
    json_object *first = classes ? json_object_array_get_idx(classes, 0) : NULL;
    if (!json_object_is_type(first, json_type_string))
        return GW_OK;
    const char *name = json_object_get_string(first);
    out->class_name = gw_arena_copy(&out->strings, name, strlen(name));
    return out->class_name ? GW_OK : GW_OUT_OF_MEMORY(err);
}

static gw_status read_config(json_object *config, void *context, gw_error *err)
{
    static const char *const unsupported[] = {"pruned_heads", "transformers_weights", NULL};
    gw_architecture *out = context;
    GW_TRY(find_family(config, &out->family, err));
    GW_TRY(gw_config_refuse(config, unsupported, err));
    GW_TRY(gw_config_check_quantization(config, err));
    GW_TRY(read_class_name(config, out, err));
    GW_TRY(read_labels(config, out, err));
    return out->family->configure(config, out, err);
}

gw_status gw_architecture_read(const char *dir, gw_architecture *out, gw_error *err)
{
    *out = (gw_architecture){.unplaced_id = -1};
    if (gw_folder_has(dir, "adapter_config.json"))
        return GW_FAIL(err, GW_UNSUPPORTED,
                       "%s: adapter_config.json describes a PEFT adapter; merge it into its model with "
                       "merge_and_unload(), and save the result in a folder of its own",
                       dir);
    GW_TRY(gw_config_read(dir, "config.json", GW_REQUIRED, read_config, out, err));
    return out->speech.frames ? gw_speech_configure(dir, out, err) : GW_OK;
}

void gw_architecture_release(gw_architecture *architecture)
{
    gw_arena_release(&architecture->strings);
}
