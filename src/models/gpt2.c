/* GPT-2 (Radford et al., 2019), and DistilGPT-2. */
#include "models/family.h"

#include <math.h>

/* ---- The model ---- */

typedef struct ends {
    gw_tensor words, positions;
    gw_norm_weights norm;
    gw_linear_weights vocabulary;
} ends;

typedef struct block {
    gw_norm_weights attention_norm, feed_forward_norm;
    gw_linear_weights qkv, attention_out, up, down;
    float attention_scale;
} block;

static gw_value embed(gw_graph *g, const ends *w)
{
    gw_value words = gw_scaled_lookup(g, GW_DECODER, &w->words, GW_TOKEN_IDS, 1);
    return gw_add(g, words, gw_scaled_lookup(g, GW_DECODER, &w->positions, GW_POSITIONS, 1));
}

/* x += attend(norm(x)), then x += feed_forward(norm(x)). */
static gw_value decode(gw_graph *g, const gw_architecture *model, const block *w, gw_value x)
{
    gw_value h = gw_linear(g, gw_layer_norm(g, x, &w->attention_norm), &w->qkv);
    h = gw_self_attention(g, h, model->heads, w->attention_scale, true);
    x = gw_add(g, x, gw_linear(g, h, &w->attention_out));

    h = gw_linear(g, gw_layer_norm(g, x, &w->feed_forward_norm), &w->up);
    return gw_add(g, x, gw_linear(g, gw_activate(g, h, model->activation), &w->down));
}

/* ---- Its weights ---- */

static ends read_ends(gw_weight_reader *r, const gw_architecture *model, const char *prefix)
{
    ends w;
    gw_weights_enter(r, "%s", prefix);
    w.words = gw_read_matrix(r, "wte", model->vocabulary_size, model->width);
    w.positions = gw_read_matrix(r, "wpe", model->positions, model->width);
    w.norm = gw_read_norm(r, "ln_f", model->width, model->norm_epsilon);
    gw_weights_enter(r, "%s", "");
    w.vocabulary = (gw_linear_weights){.parts = 1, .weight = {gw_read_tied(r, "lm_head", model->untied, &w.words)}};
    return w;
}

static block read_block(gw_weight_reader *r, const gw_architecture *model, const char *prefix, int32_t index)
{
    const int64_t width = model->width, head_size = width / model->heads;
    block w;
    gw_weights_enter(r, "%sh.%d.", prefix, index);
    w.attention_norm = gw_read_norm(r, "ln_1", width, model->norm_epsilon);
    w.qkv = gw_read_conv1d(r, "attn.c_attn", 3 * width, width);
    w.attention_out = gw_read_conv1d(r, "attn.c_proj", width, width);
    w.feed_forward_norm = gw_read_norm(r, "ln_2", width, model->norm_epsilon);
    w.up = gw_read_conv1d(r, "mlp.c_fc", model->feed_forward_width, width);
    w.down = gw_read_conv1d(r, "mlp.c_proj", width, model->feed_forward_width);
    w.attention_scale = model->gpt2.scales_by_head_size ? 1 / sqrtf((float)head_size) : 1;
    if (model->gpt2.scales_by_layer)
        w.attention_scale /= (float)(index + 1);
    return w;
}

static gw_status record(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, gw_network *out)
{
    const char *prefix = gw_weights_have(r, "wte") ? "" : "transformer.";
    const ends outer = read_ends(r, model, prefix);
    GW_TRY(r->status);
    gw_value x = embed(g, &outer);
    for (int32_t i = 0; i < model->layers; i++) {
        const block weights = read_block(r, model, prefix, i);
        GW_TRY(r->status);
        x = decode(g, model, &weights, x);
    }
    out->next_token_logits = gw_linear(g, gw_layer_norm(g, x, &outer.norm), &outer.vocabulary);
    return GW_OK;
}

/* ---- Its config.json, with the defaults of transformers' GPT2Config ---- */

static gw_status configure(const json_object *config, gw_architecture *out, gw_error *err)
{
    static const char *const unsupported[] = {"add_cross_attention", NULL};
    GW_TRY(gw_config_refuse(config, unsupported, err));
    GW_TRY(gw_config_generator(config, out, err));
    GW_TRY(gw_config_size(config, "n_layer", 12, GW_MAX_LAYERS, &out->layers, err));
    GW_TRY(gw_config_size(config, "n_embd", 768, GW_MAX_WIDTH, &out->width, err));
    GW_TRY(gw_config_size(config, "n_head", 12, GW_MAX_HEADS, &out->heads, err));
    GW_TRY(gw_config_aliases(config, &out->layers, &out->width, &out->heads, err));
    GW_TRY(gw_config_size(config, "n_inner", 4 * out->width, GW_MAX_WIDTH, &out->feed_forward_width, err));
    GW_TRY(gw_config_size(config, "n_positions", 1024, GW_MAX_POSITIONS, &out->positions, err));
    GW_TRY(gw_config_size(config, "max_position_embeddings", out->positions, GW_MAX_POSITIONS, &out->positions, err));
    GW_TRY(gw_config_divides("n_embd", out->width, "n_head", out->heads, err));
    GW_TRY(gw_config_epsilon(config, "layer_norm_epsilon", 1e-5, &out->norm_epsilon, err));
    out->max_tokens = out->positions;
    out->activation = GW_GELU_TANH;
    out->gpt2.scales_by_head_size = true;
    GW_TRY(gw_config_activation(config, "activation_function", &out->activation, err));
    GW_TRY(gw_json_get_bool(config, "scale_attn_weights", GW_OPTIONAL, &out->gpt2.scales_by_head_size, err));
    return gw_json_get_bool(config, "scale_attn_by_inverse_layer_idx", GW_OPTIONAL, &out->gpt2.scales_by_layer, err);
}

const gw_family gw_gpt2 = {"gpt2", NULL, configure, record};
