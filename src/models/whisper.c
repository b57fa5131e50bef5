/* Whisper (Radford et al., 2022), in every size. */
#include "models/family.h"

#include <math.h>

/* ---- The model ---- */

typedef struct stem {
    gw_linear_weights first, second;
    gw_tensor positions;
} stem;

typedef struct layer {
    int32_t heads;
    gw_linear_weights qkv, self_out, cross_q, cross_kv, cross_out, up, down;
    gw_norm_weights self_norm, cross_norm, feed_forward_norm;
} layer;

static gw_value listen(gw_graph *g, const gw_architecture *model, const stem *w)
{
    gw_value x = gw_convolve_features(g, model->speech.bins, model->speech.frames, &w->first);
    x = gw_convolve_halving(g, gw_activate(g, x, GW_GELU), &w->second);
    return gw_add(g, gw_activate(g, x, GW_GELU), gw_lookup(g, &w->positions, GW_POSITIONS));
}

/* Each sublayer is x += f(norm(x)). `source` is the encoder's result, which only a decoder's layer has. */
static gw_value transform(gw_graph *g, const gw_architecture *model, const layer *w, gw_value x, const gw_value *source)
{
    const int32_t head_size = model->width / w->heads;
    const float scale = 1 / sqrtf((float)head_size);
    gw_value h = gw_linear(g, gw_layer_norm(g, x, &w->self_norm), &w->qkv);
    h = gw_self_attention(g, h, w->heads, scale, source != NULL);
    x = gw_add(g, x, gw_linear(g, h, &w->self_out));

    if (source) {
        h = gw_linear(g, gw_layer_norm(g, x, &w->cross_norm), &w->cross_q);
        h = gw_cross_attention(g, h, gw_linear(g, *source, &w->cross_kv), w->heads, scale);
        x = gw_add(g, x, gw_linear(g, h, &w->cross_out));
    }

    h = gw_linear(g, gw_layer_norm(g, x, &w->feed_forward_norm), &w->up);
    return gw_add(g, x, gw_linear(g, gw_activate(g, h, model->activation), &w->down));
}

/* ---- Its weights ---- */

/* The projections named before the keys', the keys', which has no bias, and the values'. */
static gw_linear_weights read_projections(gw_weight_reader *r, const char *const *layers, int32_t count, int64_t width)
{
    gw_linear_weights stacked = {0};
    for (int32_t i = 0; i < count; i++) {
        const gw_linear_weights part = gw_read_linear(r, layers[i], width, width, i != count - 2);
        stacked.weight[stacked.parts] = part.weight[0];
        stacked.bias[stacked.parts++] = part.bias[0];
    }
    return stacked;
}

static layer read_layer(gw_weight_reader *r, const gw_architecture *model, bool decodes)
{
    static const char *const qkv[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    static const char *const cross_kv[] = {"encoder_attn.k_proj", "encoder_attn.v_proj"};
    const int64_t width = model->width, inner = decodes ? model->feed_forward_width : model->speech.feed_forward_width;
    layer w = {.heads = decodes ? model->heads : model->speech.heads};
    w.self_norm = gw_read_norm(r, "self_attn_layer_norm", width, model->norm_epsilon);
    w.qkv = read_projections(r, qkv, GW_COUNT(qkv), width);
    w.self_out = gw_read_linear(r, "self_attn.out_proj", width, width, true);
    if (decodes) {
        w.cross_norm = gw_read_norm(r, "encoder_attn_layer_norm", width, model->norm_epsilon);
        w.cross_q = gw_read_linear(r, "encoder_attn.q_proj", width, width, true);
        w.cross_kv = read_projections(r, cross_kv, GW_COUNT(cross_kv), width);
        w.cross_out = gw_read_linear(r, "encoder_attn.out_proj", width, width, true);
    }
    w.feed_forward_norm = gw_read_norm(r, "final_layer_norm", width, model->norm_epsilon);
    w.up = gw_read_linear(r, "fc1", inner, width, true);
    w.down = gw_read_linear(r, "fc2", width, inner, true);
    return w;
}

/* The encoder's layers and closing norm, or with a `source` the decoder's. */
static gw_status record_stack(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, const char *prefix,
                              const gw_value *source, gw_value *x)
{
    const char *stack = source ? "decoder" : "encoder";
    for (int32_t i = 0; i < (source ? model->layers : model->encoder_layers); i++) {
        gw_weights_enter(r, "%s%s.layers.%d.", prefix, stack, i);
        const layer weights = read_layer(r, model, source != NULL);
        GW_TRY(r->status);
        *x = transform(g, model, &weights, *x, source);
    }
    gw_weights_enter(r, "%s%s.", prefix, stack);
    const gw_norm_weights norm = gw_read_norm(r, "layer_norm", model->width, model->norm_epsilon);
    GW_TRY(r->status);
    *x = gw_layer_norm(g, source ? gw_chosen_rows(g, *x) : *x, &norm);
    return GW_OK;
}

static gw_status record(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, gw_network *out)
{
    const char *prefix = gw_weights_have(r, "encoder.conv1") ? "" : "model.";
    stem ear;
    gw_weights_enter(r, "%s", prefix);
    ear.first = gw_read_convolution(r, "encoder.conv1", model->width, model->speech.bins);
    ear.second = gw_read_convolution(r, "encoder.conv2", model->width, model->width);
    ear.positions = gw_read_matrix(r, "encoder.embed_positions", model->speech.frames / 2, model->width);
    const gw_tensor words = gw_read_matrix(r, "decoder.embed_tokens", model->vocabulary_size, model->width);
    const gw_tensor positions = gw_read_matrix(r, "decoder.embed_positions", model->positions, model->width);
    gw_weights_enter(r, "%s", "");
    const gw_linear_weights vocabulary = {.parts = 1, .weight = {gw_read_tied(r, "proj_out", model->untied, &words)}};
    GW_TRY(r->status);

    gw_value source = listen(g, model, &ear);
    GW_TRY(record_stack(model, r, g, prefix, NULL, &source));
    gw_value x = gw_scaled_lookup(g, GW_DECODER, &words, GW_TOKEN_IDS, 1);
    x = gw_add(g, x, gw_scaled_lookup(g, GW_DECODER, &positions, GW_POSITIONS, 1));
    GW_TRY(record_stack(model, r, g, prefix, &source, &x));
    out->next_token_logits = gw_linear(g, x, &vocabulary);
    return GW_OK;
}

/* ---- Its config.json, with the defaults of transformers' WhisperConfig, whose model never uses scale_embedding ----
 */

static gw_status configure(const json_object *config, gw_architecture *out, gw_error *err)
{
    gw_speech_architecture *speech = &out->speech;
    GW_TRY(gw_config_generator(config, out, err));
    GW_TRY(gw_config_size(config, "d_model", 384, GW_MAX_WIDTH, &out->width, err));
    GW_TRY(gw_config_size(config, "num_mel_bins", 80, GW_MAX_MEL_BINS, &speech->bins, err));
    GW_TRY(gw_config_size(config, "encoder_layers", 4, GW_MAX_LAYERS, &out->encoder_layers, err));
    GW_TRY(gw_config_size(config, "decoder_layers", 4, GW_MAX_LAYERS, &out->layers, err));
    GW_TRY(gw_config_size(config, "encoder_attention_heads", 6, GW_MAX_HEADS, &speech->heads, err));
    GW_TRY(gw_config_size(config, "decoder_attention_heads", 6, GW_MAX_HEADS, &out->heads, err));
    GW_TRY(gw_config_size(config, "num_key_value_heads", speech->heads, GW_MAX_HEADS, &speech->heads, err));
    GW_TRY(gw_config_aliases(config, &out->encoder_layers, &out->width, &speech->heads, err));
    GW_TRY(gw_config_size(config, "encoder_ffn_dim", 1536, GW_MAX_WIDTH, &speech->feed_forward_width, err));
    GW_TRY(gw_config_size(config, "decoder_ffn_dim", 1536, GW_MAX_WIDTH, &out->feed_forward_width, err));
    GW_TRY(gw_config_size(config, "max_source_positions", 1500, GW_MAX_SPEECH_POSITIONS, &speech->frames, err));
    GW_TRY(gw_config_size(config, "max_target_positions", 448, GW_MAX_POSITIONS, &out->positions, err));
    GW_TRY(gw_config_divides("d_model", out->width, "encoder_attention_heads", speech->heads, err));
    GW_TRY(gw_config_divides("d_model", out->width, "decoder_attention_heads", out->heads, err));
    speech->frames *= 2;
    out->max_tokens = out->positions;
    out->norm_epsilon = 1e-5f;
    out->activation = GW_GELU;
    return gw_config_activation(config, "activation_function", &out->activation, err);
}

const gw_family gw_whisper = {"whisper", NULL, configure, record};
