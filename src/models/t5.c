/* T5 (Raffel et al., 2020), and T5 1.1 and Flan-T5 with their gated feed-forward layers (Shazeer, 2020).
 *
 * T5's residual stream passes fp16's range, so it is carried at a fraction of its size. Only RMS norms read it, and
 * with their epsilon scaled to match they give the same result. The fraction is a power of two, which rounds nothing.
 */
#include "calls/position_bias.h"
#include "models/family.h"

#include <math.h>
#include <string.h>

static const float stream_scale = 0x1p-6f;

/* T5 has no table of positions; this only bounds what a request may ask for. */
enum { MAX_TOKENS = 1 << 16, MAX_BUCKETS = 1 << 16 };

/* ---- The model ---- */

typedef struct attention {
    gw_norm_weights norm;
    gw_linear_weights in, source_in, out; /* `in` gives Q, K and V; or Q, and `source_in` K and V */
} attention;

typedef struct feed_forward {
    gw_norm_weights norm;
    gw_linear_weights up, down;
} feed_forward;

typedef struct block {
    attention self, cross;
    feed_forward mix;
} block;

/* Each sublayer is x += f(norm(x)). `source` is the encoder's result, which only a decoder's block has. */
static gw_value transform(gw_graph *g, const gw_architecture *model, const block *w, const gw_attention_spec *self,
                          gw_value x, const gw_value *source)
{
    gw_value h = gw_attend(g, gw_linear(g, gw_layer_norm(g, x, &w->self.norm), &w->self.in), self);
    x = gw_add(g, x, gw_linear(g, h, &w->self.out));

    if (source) {
        h = gw_linear(g, gw_layer_norm(g, x, &w->cross.norm), &w->cross.in);
        h = gw_cross_attention(g, h, gw_linear(g, *source, &w->cross.source_in), model->heads, 1);
        x = gw_add(g, x, gw_linear(g, h, &w->cross.out));
    }

    h = gw_linear(g, gw_layer_norm(g, x, &w->mix.norm), &w->mix.up);
    h = model->t5.gated ? gw_gate(g, h, model->activation) : gw_activate(g, h, model->activation);
    return gw_add(g, x, gw_linear(g, h, &w->mix.down));
}

/* From `table`, [buckets, heads], to each head's bias at each distance. */
static gw_tensor relative_bias(gw_graph *g, const gw_architecture *model, const gw_tensor *table, bool causal)
{
    const int32_t reach = model->t5.max_distance;
    gw_tensor bias;
    float *next = gw_graph_tensor(g, model->heads, 2 * (int64_t)reach + 1, &bias);
    for (int32_t head = 0; next && head < model->heads; head++)
        for (int32_t distance = -reach; distance <= reach; distance++)
            *next++ = gw_tensor_value(table, gw_t5_bucket(model->t5.buckets, reach, !causal, distance), head);
    return bias;
}

static gw_tensor scaled(gw_graph *g, const gw_tensor *vector, float scale)
{
    gw_tensor result;
    float *values = gw_graph_tensor(g, 1, vector->columns, &result);
    if (values)
        gw_widen(values, vector->data, vector->dtype, (size_t)vector->columns);
    for (int64_t i = 0; values && i < vector->columns; i++)
        values[i] *= scale;
    return result;
}

/* ---- Its weights ---- */

static gw_norm_weights read_norm(gw_weight_reader *r, const gw_architecture *model, const char *layer)
{
    return gw_read_rms_norm(r, layer, model->width, model->norm_epsilon * stream_scale * stream_scale);
}

/* A layer whose result is added to the stream. */
static gw_linear_weights read_output(gw_weight_reader *r, const gw_architecture *model, const char *layer, int64_t in)
{
    gw_linear_weights w = gw_read_linear(r, layer, model->width, in, false);
    w.scale = stream_scale;
    return w;
}

static attention read_attention(gw_weight_reader *r, const gw_architecture *model, bool crosses)
{
    static const char *const self[] = {"SelfAttention.q", "SelfAttention.k", "SelfAttention.v", "SelfAttention.o"};
    static const char *const cross[] = {"EncDecAttention.q", "EncDecAttention.k", "EncDecAttention.v",
                                        "EncDecAttention.o"};
    const char *const *names = crosses ? cross : self;
    const int64_t inner = (int64_t)model->heads * model->t5.head_size;
    attention w = {.norm = read_norm(r, model, "layer_norm")};
    w.in = gw_read_stacked(r, names, crosses ? 1 : 3, inner, model->width, false);
    w.source_in = gw_read_stacked(r, names + 1, crosses ? 2 : 0, inner, model->width, false);
    w.out = read_output(r, model, names[3], inner);
    return w;
}

static feed_forward read_feed_forward(gw_weight_reader *r, const gw_architecture *model)
{
    static const char *const plain[] = {"DenseReluDense.wi"};
    static const char *const gated[] = {"DenseReluDense.wi_0", "DenseReluDense.wi_1"};
    feed_forward w = {.norm = read_norm(r, model, "layer_norm")};
    w.up = gw_read_stacked(r, model->t5.gated ? gated : plain, model->t5.gated ? 2 : 1, model->feed_forward_width,
                           model->width, false);
    w.down = read_output(r, model, "DenseReluDense.wo", model->feed_forward_width);
    return w;
}

static block read_block(gw_weight_reader *r, const gw_architecture *model, const char *stack, bool decodes,
                        int32_t index)
{
    block w = {0};
    gw_weights_enter(r, "%s.block.%d.layer.0.", stack, index);
    w.self = read_attention(r, model, false);
    if (decodes) {
        gw_weights_enter(r, "%s.block.%d.layer.1.", stack, index);
        w.cross = read_attention(r, model, true);
    }
    gw_weights_enter(r, "%s.block.%d.layer.%d.", stack, index, decodes ? 2 : 1);
    w.mix = read_feed_forward(r, model);
    return w;
}

/* The encoder, or with a `source` the decoder. The first block's bias serves them all. */
static gw_status record_stack(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, const gw_tensor *shared,
                              const gw_value *source, gw_value *out)
{
    const bool decodes = source != NULL;
    const char *stack = decodes ? "decoder" : "encoder";
    gw_weights_enter(r, "%s.", stack);
    const gw_tensor words = gw_read_tied(r, "embed_tokens", false, shared);
    const gw_tensor buckets =
        gw_read_matrix(r, "block.0.layer.0.SelfAttention.relative_attention_bias", model->t5.buckets, model->heads);
    gw_norm_weights norm = read_norm(r, model, "final_layer_norm");
    GW_TRY(r->status);
    if (decodes && model->t5.scales_output)
        norm.gain = scaled(g, &norm.gain, 1 / sqrtf((float)model->width));

    const gw_attention_spec self = {model->heads, 1, decodes, relative_bias(g, model, &buckets, decodes)};
    gw_value x = gw_scaled_lookup(g, decodes ? GW_DECODER : GW_ENCODER, &words, GW_TOKEN_IDS, stream_scale);
    for (int32_t i = 0; i < (decodes ? model->layers : model->encoder_layers); i++) {
        const block weights = read_block(r, model, stack, decodes, i);
        GW_TRY(r->status);
        x = transform(g, model, &weights, &self, x, source);
    }
    *out = gw_layer_norm(g, x, &norm);
    return GW_OK;
}

static gw_status record(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, gw_network *out)
{
    static const char *const tables[] = {"shared", "encoder.embed_tokens", "decoder.embed_tokens", NULL};
    const gw_tensor shared = gw_read_any_matrix(r, tables, model->vocabulary_size, model->width);
    const gw_linear_weights vocabulary = {.parts = 1, .weight = {gw_read_tied(r, "lm_head", model->untied, &shared)}};
    gw_value x;
    GW_TRY(record_stack(model, r, g, &shared, NULL, &out->hidden_states));
    GW_TRY(record_stack(model, r, g, &shared, &out->hidden_states, &x));
    out->next_token_logits = gw_linear(g, x, &vocabulary);
    return GW_OK;
}

/* ---- Its config.json, with the defaults of transformers' T5Config ---- */

static gw_status configure_feed_forward(const json_object *config, gw_architecture *out, gw_error *err)
{
    static const char gated[] = "gated-";
    const char *kind = "relu";
    GW_TRY(gw_json_get_string(config, "feed_forward_proj", GW_OPTIONAL, &kind, err));
    out->t5.gated = strncmp(kind, gated, strlen(gated)) == 0;
    const char *activation = strcmp(kind, "gated-gelu") == 0 ? "gelu_new" : kind + (out->t5.gated ? strlen(gated) : 0);
    GW_TRY(gw_activation_named("feed_forward_proj", activation, &out->activation, err));
    GW_TRY(gw_config_activation(config, "dense_act_fn", &out->activation, err));
    return gw_json_get_bool(config, "is_gated_act", GW_OPTIONAL, &out->t5.gated, err);
}

static gw_status configure_bias(const json_object *config, gw_architecture *out, gw_error *err)
{
    out->t5.buckets = 32;
    GW_TRY(gw_json_get_int32(config, "relative_attention_num_buckets", GW_OPTIONAL, 4, MAX_BUCKETS, &out->t5.buckets,
                             err));
    GW_TRY(gw_config_size(config, "relative_attention_max_distance", 128, MAX_TOKENS, &out->t5.max_distance, err));
    if (out->heads * out->t5.max_distance > GW_MAX_RELATIVE_BIASES)
        return GW_FAIL(err, GW_BAD_FILE,
                       "\"num_heads\" times \"relative_attention_max_distance\" is %d, and the limit is %d",
                       out->heads * out->t5.max_distance, GW_MAX_RELATIVE_BIASES);
    if (out->t5.max_distance > out->t5.buckets / 2)
        return GW_OK;
    return GW_FAIL(err, GW_BAD_FILE,
                   "\"relative_attention_max_distance\" is %d, and must be more than half of the %d buckets",
                   out->t5.max_distance, out->t5.buckets);
}

static gw_status configure(const json_object *config, gw_architecture *out, gw_error *err)
{
    GW_TRY(gw_config_generator(config, out, err));
    GW_TRY(gw_config_size(config, "num_layers", 6, GW_MAX_LAYERS, &out->encoder_layers, err));
    GW_TRY(gw_config_size(config, "num_decoder_layers", out->encoder_layers, GW_MAX_LAYERS, &out->layers, err));
    GW_TRY(gw_config_size(config, "d_model", 512, GW_MAX_WIDTH, &out->width, err));
    GW_TRY(gw_config_size(config, "num_heads", 8, GW_MAX_HEADS, &out->heads, err));
    GW_TRY(gw_config_aliases(config, &out->encoder_layers, &out->width, &out->heads, err));
    GW_TRY(gw_config_size(config, "d_kv", 64, GW_MAX_WIDTH, &out->t5.head_size, err));
    GW_TRY(gw_config_size(config, "head_dim", out->t5.head_size, GW_MAX_WIDTH, &out->t5.head_size, err));
    GW_TRY(gw_config_size(config, "d_ff", 2048, GW_MAX_WIDTH, &out->feed_forward_width, err));
    GW_TRY(gw_config_epsilon(config, "layer_norm_epsilon", 1e-6, &out->norm_epsilon, err));
    GW_TRY(configure_feed_forward(config, out, err));
    GW_TRY(configure_bias(config, out, err));
    out->max_tokens = MAX_TOKENS;
    out->prefers_bf16 = true;
    /* transformers 5 saves every T5 as tied, and keeps the old meaning of that option here. */
    out->t5.scales_output = !out->untied;
    return gw_json_get_bool(config, "scale_decoder_outputs", GW_OPTIONAL, &out->t5.scales_output, err);
}

const gw_family gw_t5 = {"t5", NULL, configure, record};
