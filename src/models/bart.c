/* BART (Lewis et al., 2020). */
#include "models/family.h"

#include <math.h>

/* Its tables of positions begin with rows that nothing uses. */
enum { UNUSED_POSITIONS = 2 };

/* ---- The model ---- */

typedef struct embeddings {
    gw_tensor words, positions;
    gw_norm_weights norm;
} embeddings;

typedef struct layer {
    int32_t heads;
    gw_linear_weights qkv, self_out, cross_q, cross_kv, cross_out, up, down;
    gw_norm_weights self_norm, cross_norm, output_norm;
} layer;

static gw_value embed(gw_graph *g, const gw_architecture *model, const embeddings *w, gw_stack stack)
{
    const float scale = model->bart.scales_embeddings ? sqrtf((float)model->width) : 1;
    gw_value x = gw_scaled_lookup(g, stack, &w->words, GW_TOKEN_IDS, scale);
    x = gw_add(g, x, gw_scaled_lookup(g, stack, &w->positions, GW_POSITIONS, 1));
    return gw_layer_norm(g, x, &w->norm);
}

/* Each sublayer is x = norm(x + f(x)). `source` is the encoder's result, which only a decoder's layer has. */
static gw_value transform(gw_graph *g, const gw_architecture *model, const layer *w, gw_value x, const gw_value *source)
{
    const int32_t head_size = model->width / w->heads;
    const float scale = 1 / sqrtf((float)head_size);
    gw_value h = gw_self_attention(g, gw_linear(g, x, &w->qkv), w->heads, scale, source != NULL);
    x = gw_layer_norm(g, gw_add(g, x, gw_linear(g, h, &w->self_out)), &w->self_norm);

    if (source) {
        h = gw_linear(g, x, &w->cross_q);
        h = gw_cross_attention(g, h, gw_linear(g, *source, &w->cross_kv), w->heads, scale);
        x = gw_layer_norm(g, gw_add(g, x, gw_linear(g, h, &w->cross_out)), &w->cross_norm);
    }

    h = gw_activate(g, gw_linear(g, x, &w->up), model->activation);
    return gw_layer_norm(g, gw_add(g, x, gw_linear(g, h, &w->down)), &w->output_norm);
}

/* ---- Its weights ---- */

static layer read_layer(gw_weight_reader *r, const gw_architecture *model, bool decodes)
{
    static const char *const qkv[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    static const char *const cross_kv[] = {"encoder_attn.k_proj", "encoder_attn.v_proj"};
    const int64_t width = model->width;
    const int64_t inner = decodes ? model->feed_forward_width : model->bart.encoder_feed_forward_width;
    layer w = {.heads = decodes ? model->heads : model->bart.encoder_heads};
    w.qkv = gw_read_stacked(r, qkv, GW_COUNT(qkv), width, width, true);
    w.self_out = gw_read_linear(r, "self_attn.out_proj", width, width, true);
    w.self_norm = gw_read_norm(r, "self_attn_layer_norm", width, model->norm_epsilon);
    if (decodes) {
        w.cross_q = gw_read_linear(r, "encoder_attn.q_proj", width, width, true);
        w.cross_kv = gw_read_stacked(r, cross_kv, GW_COUNT(cross_kv), width, width, true);
        w.cross_out = gw_read_linear(r, "encoder_attn.out_proj", width, width, true);
        w.cross_norm = gw_read_norm(r, "encoder_attn_layer_norm", width, model->norm_epsilon);
    }
    w.up = gw_read_linear(r, "fc1", inner, width, true);
    w.down = gw_read_linear(r, "fc2", width, inner, true);
    w.output_norm = gw_read_norm(r, "final_layer_norm", width, model->norm_epsilon);
    return w;
}

static embeddings read_embeddings(gw_weight_reader *r, const gw_architecture *model, const gw_tensor *shared)
{
    embeddings w = {.words = gw_read_tied(r, "embed_tokens", false, shared)};
    w.positions = gw_read_matrix(r, "embed_positions", model->positions + UNUSED_POSITIONS, model->width);
    w.norm = gw_read_norm(r, "layernorm_embedding", model->width, model->norm_epsilon);
    if (r->status == GW_OK)
        w.positions = gw_tensor_rows(&w.positions, UNUSED_POSITIONS, model->positions);
    return w;
}

/* The encoder, or with a `source` the decoder. */
static gw_status record_stack(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, const char *prefix,
                              const gw_tensor *shared, const gw_value *source, gw_value *x)
{
    const char *stack = source ? "decoder" : "encoder";
    gw_weights_enter(r, "%s%s.", prefix, stack);
    const embeddings tables = read_embeddings(r, model, shared);
    GW_TRY(r->status);
    *x = embed(g, model, &tables, source ? GW_DECODER : GW_ENCODER);
    for (int32_t i = 0; i < (source ? model->layers : model->encoder_layers); i++) {
        gw_weights_enter(r, "%s%s.layers.%d.", prefix, stack, i);
        const layer weights = read_layer(r, model, source != NULL);
        GW_TRY(r->status);
        *x = transform(g, model, &weights, *x, source);
    }
    return GW_OK;
}

static gw_status record(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, gw_network *out)
{
    static const char *const tables[] = {"shared", "decoder.embed_tokens", "encoder.embed_tokens", NULL};
    const char *prefix = gw_weights_have(r, "encoder.embed_positions") ? "" : "model.";
    gw_weights_enter(r, "%s", prefix);
    const gw_tensor shared = gw_read_any_matrix(r, tables, model->vocabulary_size, model->width);
    gw_weights_enter(r, "%s", "");
    gw_linear_weights vocabulary = {.parts = 1, .weight = {gw_read_tied(r, "lm_head", model->untied, &shared)}};
    vocabulary.bias[0] = gw_read_optional_row(r, "final_logits_bias", model->vocabulary_size);
    gw_value x;
    GW_TRY(record_stack(model, r, g, prefix, &shared, NULL, &out->hidden_states));
    GW_TRY(record_stack(model, r, g, prefix, &shared, &out->hidden_states, &x));
    out->next_token_logits = gw_linear(g, x, &vocabulary);
    return GW_OK;
}

/* ---- Its config.json, with the defaults of transformers' BartConfig ---- */

static gw_status configure(const json_object *config, gw_architecture *out, gw_error *err)
{
    GW_TRY(gw_config_generator(config, out, err));
    GW_TRY(gw_config_size(config, "d_model", 1024, GW_MAX_WIDTH, &out->width, err));
    GW_TRY(gw_config_size(config, "encoder_layers", 12, GW_MAX_LAYERS, &out->encoder_layers, err));
    GW_TRY(gw_config_size(config, "decoder_layers", 12, GW_MAX_LAYERS, &out->layers, err));
    GW_TRY(gw_config_size(config, "encoder_attention_heads", 16, GW_MAX_HEADS, &out->bart.encoder_heads, err));
    GW_TRY(gw_config_size(config, "decoder_attention_heads", 16, GW_MAX_HEADS, &out->heads, err));
    GW_TRY(gw_config_aliases(config, &out->encoder_layers, &out->width, &out->bart.encoder_heads, err));
    GW_TRY(gw_config_size(config, "encoder_ffn_dim", 4096, GW_MAX_WIDTH, &out->bart.encoder_feed_forward_width, err));
    GW_TRY(gw_config_size(config, "decoder_ffn_dim", 4096, GW_MAX_WIDTH, &out->feed_forward_width, err));
    GW_TRY(gw_config_size(config, "max_position_embeddings", 1024, GW_MAX_POSITIONS, &out->positions, err));
    GW_TRY(gw_config_divides("d_model", out->width, "encoder_attention_heads", out->bart.encoder_heads, err));
    GW_TRY(gw_config_divides("d_model", out->width, "decoder_attention_heads", out->heads, err));
    out->max_tokens = out->positions;
    out->norm_epsilon = 1e-5f;
    out->activation = GW_GELU;
    GW_TRY(gw_config_activation(config, "activation_function", &out->activation, err));
    return gw_json_get_bool(config, "scale_embedding", GW_OPTIONAL, &out->bart.scales_embeddings, err);
}

const gw_family gw_bart = {"bart", NULL, configure, record};
