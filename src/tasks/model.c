#include "tasks/model.h"

#include "calls/tactic_file.h"
#include "formats/file.h"
#include "formats/generation.h"
#include "models/sentence.h"
#include "plan/runner.h"
#include "text/tokenizer.h"

#include <inttypes.h>
#include <string.h>

static const gw_model_desc default_desc = {.size = sizeof default_desc, .device = "auto"};

void gw_model_desc_init(gw_model_desc *desc, size_t size)
{
    gw_desc_write(desc, size, &default_desc, sizeof default_desc);
}

static gw_status choose_device(gw_model *model, const gw_model_desc *desc, gw_error *err)
{
    GW_TRY(gw_check_threads(desc->threads, err));
    if ((int)desc->dtype < GW_DTYPE_AUTO || desc->dtype > GW_E4M3)
        return GW_FAIL(err, GW_INVALID, "dtype is %d, which is no gw_dtype", (int)desc->dtype);
    GW_TRY(gw_device_find(desc->device ? desc->device : "auto", desc->warning, desc->user, &model->device, err));
    model->threads = desc->threads ? desc->threads : gw_default_threads();
    model->dtype = desc->dtype;
    if (model->device.kind != GW_CPU)
        return GW_OK;
    if (desc->dtype == GW_F16 || desc->dtype == GW_BF16)
        return GW_FAIL(err, GW_UNSUPPORTED,
                       "%s needs a GPU: on the CPU, models run in fp32 or fp8, whatever their stored type",
                       gw_dtype_name(desc->dtype));
    model->device.processors = model->threads;
    return GW_OK;
}

/* Two empty texts show a tokenizer's pair template, which need not be that of the model's family. */
static gw_status probe_pair_layout(gw_model *model, gw_tokens *tokens, gw_error *err)
{
    gw_encode_desc desc;
    gw_encode_desc_init(&desc, sizeof desc);
    desc.text = "";
    GW_TRY(gw_tokenizer_encode(model->tokenizer, &desc, tokens, err));
    size_t single = gw_tokens_count(tokens);
    desc.pair = "";
    GW_TRY(gw_tokenizer_encode(model->tokenizer, &desc, tokens, err));
    size_t pair = gw_tokens_count(tokens);
    model->pairs = (gw_pair_layout){.known = single == 2 && (pair == 3 || pair == 4), .doubles_separator = pair == 4};
    if (model->pairs.known && model->usage.gives_type_ids)
        model->pairs.second_type = gw_tokens_type_ids(tokens)[pair - 1];
    return GW_OK;
}

static gw_status open_tokenizer(gw_model *model, gw_error *err)
{
    const gw_architecture *architecture = &model->architecture;
    const char *dir = model->recipe.transformer_dir;
    gw_tokenizer_usage *usage = &model->usage;
    *usage = (gw_tokenizer_usage){.max_tokens = INT32_MAX, .gives_type_ids = architecture->family == &gw_bert};
    GW_TRY(gw_tokenizer_usage_read(dir, usage, err));
    if (model->recipe.max_tokens)
        usage->max_tokens = model->recipe.max_tokens;
    usage->max_tokens = (int32_t)gw_min(usage->max_tokens, architecture->max_tokens);
    usage->gives_type_ids = usage->gives_type_ids && architecture->token_types > 0;

    model->pairs = (gw_pair_layout){
        .known = true, .doubles_separator = architecture->doubles_separator, .second_type = usage->gives_type_ids};
    if (!gw_tokenizer_present(dir))
        return GW_OK;
    GW_TRY(gw_tokenizer_open(dir, &model->tokenizer, err));
    gw_tokens *tokens = NULL;
    GW_TRY(gw_tokens_create(&tokens, err));
    gw_status status = probe_pair_layout(model, tokens, err);
    gw_tokens_destroy(tokens);
    return status;
}

static gw_status record_outputs(gw_model *model, const gw_network *network, gw_error *err)
{
    const gw_recipe *recipe = &model->recipe;
    gw_graph *graph = model->graph;
    if (!model->architecture.generates || gw_has_source_text(&model->architecture))
        gw_graph_set_output(graph, GW_HIDDEN_STATES, network->hidden_states);
    if (model->architecture.generates) {
        gw_graph_set_output(graph, GW_NEXT_TOKEN_LOGITS, network->next_token_logits);
        return GW_OK;
    }
    if (recipe->pooling_count) {
        gw_value result;
        GW_TRY(gw_record_recipe(graph, recipe, network->hidden_states, model->architecture.width, &result,
                                &model->parameters, err));
        gw_graph_set_output(graph, recipe->cross_encoder ? GW_LOGITS : GW_EMBEDDINGS, result);
    }
    /* sentence-transformers embeds with a cross-encoder as it does with a bare model. */
    if (recipe->cross_encoder)
        gw_graph_set_output(graph, GW_EMBEDDINGS,
                            gw_pool_tokens(graph, network->hidden_states, (gw_pooling[]){GW_POOL_MEAN}, 1, false));
    bool modules_give_logits = recipe->cross_encoder && recipe->pooling_count;
    if (network->classifies && !modules_give_logits)
        gw_graph_set_output(graph, GW_LOGITS, network->logits);
    return GW_OK;
}

static gw_dtype default_activations(const gw_model *model)
{
    if (model->device.kind == GW_CPU)
        return GW_F32;
    /* A model trained in bf16 may pass the range of fp16. */
    return model->architecture.prefers_bf16 || gw_checkpoint_dtype(model->checkpoint) == GW_BF16 ? GW_BF16 : GW_F16;
}

/* Settles the model's types, of which `dtype` is until now the one that was asked for. */
static gw_status create_graph(gw_model *model, gw_error *err)
{
    const bool stored_in_e4m3 = gw_checkpoint_has_e4m3(model->checkpoint);
    if (model->dtype == GW_DTYPE_AUTO)
        model->dtype = stored_in_e4m3 ? GW_E4M3 : default_activations(model);
    model->activations = model->dtype == GW_E4M3 ? default_activations(model) : model->dtype;
    GW_TRY(gw_graph_create(&model->device, model->activations, &model->graph, err));
    /* Whoever made an FP8 checkpoint has chosen which layers to spare. */
    if (model->dtype == GW_E4M3)
        gw_graph_hold_weights(model->graph, stored_in_e4m3 ? GW_WEIGHTS_AS_STORED : GW_WEIGHTS_ROUNDED);
    return GW_OK;
}

static gw_status build_graph(gw_model *model, bool copy_weights, gw_error *err)
{
    GW_TRY(create_graph(model, err));
    if (copy_weights)
        gw_graph_copy_tables(model->graph);

    gw_architecture *architecture = &model->architecture;
    gw_weight_reader weights = {.checkpoint = model->checkpoint, .err = err};
    gw_network network = {0};
    GW_TRY(architecture->family->record(architecture, &weights, model->graph, &network));
    model->parameters = weights.parameters;
    model->no_head = network.no_head;
    GW_TRY(record_outputs(model, &network, err));
    gw_status status = gw_graph_finish(model->graph, model->threads, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "%s", model->dir);
        return status;
    }

    int32_t kept = model->recipe.truncate_dim && !model->recipe.cross_encoder ? model->recipe.truncate_dim : INT32_MAX;
    model->embedding_size = (int32_t)gw_min(gw_graph_output_width(model->graph, GW_EMBEDDINGS), kept);
    int32_t labels = (int32_t)gw_graph_output_width(model->graph, GW_LOGITS);
    return labels == architecture->labels ? GW_OK : gw_number_labels(architecture, labels, err);
}

static gw_status load(gw_model *model, const char *dir, const gw_model_desc *desc, gw_error *err)
{
    gw_ratios ratios;
    GW_TRY(gw_environment_ratios(&ratios, err));
    GW_TRY(choose_device(model, desc, err));
    if (!gw_is_folder(dir))
        return GW_FAIL(err, GW_BAD_FILE, "%s: %s; a model is the folder that holds its config.json", dir,
                       gw_file_exists(dir) ? "is not a folder" : "there is no such folder");
    model->dir = gw_strdup(dir);
    if (!model->dir)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(gw_recipe_read(dir, &model->recipe, err));
    GW_TRY(gw_architecture_read(model->recipe.transformer_dir, &model->architecture, err));
    if (model->architecture.generates)
        GW_TRY(gw_generation_read(model->recipe.transformer_dir, &model->generation, err));
    /* Whisper's prompts are given whole, as with transformers' decoder_input_ids, which overrides this. */
    if (model->architecture.speech.frames)
        GW_TRY(gw_generation_options_set(model->generation, "forced_decoder_ids", "null", err));
    GW_TRY(gw_checkpoint_open(model->recipe.transformer_dir, &model->checkpoint, err));
    GW_TRY(open_tokenizer(model, err));
    GW_TRY(build_graph(model, desc->copy_weights, err));
    gw_preferences *preferences = gw_graph_preferences(model->graph);
    preferences->overlap_ratio = gw_ratio_setting(ratios.overlap);
    preferences->prefetch_ratio = gw_ratio_setting(ratios.prefetch);
    return gw_tactic_file_load(desc->tactic_file, &model->device, desc->warning, desc->user, &preferences->tactics,
                               err);
}

gw_status gw_model_open(const char *dir, const gw_model_desc *desc, gw_model **out, gw_error *err)
{
    if (out)
        *out = NULL;
    if (!dir || !out)
        return GW_FAIL(err, GW_INVALID, "gw_model_open() needs a folder, and a place for the model");
    gw_model_desc settings = default_desc;
    GW_TRY(gw_desc_read(&settings, sizeof settings, desc, "gw_model_desc", err));
    gw_model *model = gw_alloc(1, sizeof *model);
    if (!model)
        return GW_OUT_OF_MEMORY(err);
    gw_status status = load(model, dir, &settings, err);
    if (status == GW_OK)
        *out = model;
    else
        gw_model_close(model);
    return status;
}

void gw_model_close(gw_model *model)
{
    if (!model)
        return;
    if (model->graph)
        gw_graph_destroy(model->graph);
    gw_generation_options_destroy(model->generation);
    gw_tokenizer_close(model->tokenizer);
    gw_checkpoint_close(model->checkpoint);
    gw_architecture_release(&model->architecture);
    gw_recipe_release(&model->recipe);
    gw_free(model->dir);
    gw_free(model);
}

void gw_model_describe(const gw_model *model, gw_model_info *info)
{
    if (!model || !info)
        return;
    const gw_architecture *architecture = &model->architecture;
    gw_model_info ours = {
        .family = architecture->family->model_type,
        .device = model->device.name,
        .parameters = model->parameters,
        .weight_bytes = gw_graph_weight_bytes(model->graph),
        .dtype = model->dtype,
        .layers = architecture->layers,
        .hidden_size = architecture->width,
        .vocabulary_size = architecture->vocabulary_size,
        .embedding_size = model->embedding_size,
        .labels = architecture->labels,
        .max_tokens = architecture->max_tokens,
        .max_embed_tokens = model->usage.max_tokens,
        /* The softmax of one logit is always 1, so transformers takes its sigmoid. */
        .multi_label = architecture->labels == 1 || (architecture->labels > 1 && architecture->multi_label),
        .threads = model->threads,
        .generates = architecture->generates,
        .encoder_layers = architecture->encoder_layers,
        .mel_bins = architecture->speech.bins,
        .mel_frames = architecture->speech.frames,
    };
    gw_desc_write(info, info->size, &ours, sizeof ours);
}

const char *gw_model_label(const gw_model *model, int32_t index)
{
    return model && index >= 0 && index < model->architecture.labels ? model->architecture.label_names[index] : NULL;
}

const gw_tokenizer *gw_model_tokenizer(const gw_model *model)
{
    return model ? model->tokenizer : NULL;
}

gw_output gw_model_main_output(const gw_model *model)
{
    if (model->architecture.generates)
        return GW_NEXT_TOKEN_LOGITS;
    return model->architecture.labels ? GW_LOGITS : GW_EMBEDDINGS;
}

gw_status gw_require_batch(int64_t sequences, int64_t tokens, gw_error *err)
{
    if (sequences < 1 || tokens < sequences || tokens > INT32_MAX)
        return GW_FAIL(err, GW_INVALID, "%" PRId64 " sequences with %" PRId64 " tokens in all are not a possible batch",
                       sequences, tokens);
    return GW_OK;
}

gw_status gw_model_explain(const gw_model *model, int64_t sequences, int64_t tokens, gw_kernel_report_fn report,
                           void *user, gw_error *err)
{
    if (!model || !report)
        return GW_FAIL(err, GW_INVALID, "gw_model_explain() needs a model and a function to report to");
    GW_TRY(gw_require_batch(sequences, tokens, err));
    return gw_graph_explain(model->graph, gw_model_main_output(model), sequences, tokens, report, user, err);
}
