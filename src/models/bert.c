/* BERT (Devlin et al., 2019), and the families that differ from it only in names, positions and heads. */
#include "models/family.h"

#include <math.h>
#include <string.h>

/* The keys of config.json, and the tensors of a layer. */
typedef struct naming {
    const char *layers, *width, *heads, *feed_forward_width, *activation;
    const char *norm_epsilon, *token_types; /* NULL: the family has no such option */
    const char *stack;
    const char *qkv[3], *attention_out, *attention_norm, *up, *down, *output_norm;
} naming;

static const naming bert_naming = {
    .layers = "num_hidden_layers",
    .width = "hidden_size",
    .heads = "num_attention_heads",
    .feed_forward_width = "intermediate_size",
    .activation = "hidden_act",
    .norm_epsilon = "layer_norm_eps",
    .token_types = "type_vocab_size",
    .stack = "encoder.layer",
    .qkv = {"attention.self.query", "attention.self.key", "attention.self.value"},
    .attention_out = "attention.output.dense",
    .attention_norm = "attention.output.LayerNorm",
    .up = "intermediate.dense",
    .down = "output.dense",
    .output_norm = "output.LayerNorm",
};

static const naming distilbert_naming = {
    .layers = "n_layers",
    .width = "dim",
    .heads = "n_heads",
    .feed_forward_width = "hidden_dim",
    .activation = "activation",
    .stack = "transformer.layer",
    .qkv = {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
    .attention_out = "attention.out_lin",
    .attention_norm = "sa_layer_norm",
    .up = "ffn.lin1",
    .down = "ffn.lin2",
    .output_norm = "output_layer_norm",
};

typedef struct dialect {
    const naming *names;
    const char *prefix; /* of the encoder's tensors, in a checkpoint that was saved with a head */
    int32_t default_layers;
    bool from_fairseq; /* its way of counting positions and of joining pairs */
    const char *head_hidden, *head_out;
    bool head_hidden_in_encoder;
    gw_activation head_activation;
} dialect;

static const dialect bert = {.names = &bert_naming,
                             .prefix = "bert.",
                             .default_layers = 12,
                             .head_hidden = "pooler.dense",
                             .head_hidden_in_encoder = true,
                             .head_activation = GW_TANH,
                             .head_out = "classifier"};

static const dialect distilbert = {.names = &distilbert_naming,
                                   .prefix = "distilbert.",
                                   .default_layers = 6,
                                   .head_hidden = "pre_classifier",
                                   .head_activation = GW_RELU,
                                   .head_out = "classifier"};

static const dialect roberta = {.names = &bert_naming,
                                .prefix = "roberta.",
                                .default_layers = 12,
                                .from_fairseq = true,
                                .head_hidden = "classifier.dense",
                                .head_activation = GW_TANH,
                                .head_out = "classifier.out_proj"};

/* ---- The model ---- */

typedef struct embeddings {
    gw_tensor words, positions, types;
    gw_norm_weights norm;
} embeddings;

typedef struct layer {
    gw_linear_weights qkv, attention_out, up, down;
    gw_norm_weights attention_norm, output_norm;
} layer;

typedef struct head {
    gw_linear_weights hidden, out;
    gw_activation activation;
} head;

static gw_value embed(gw_graph *g, const embeddings *w)
{
    gw_value x = gw_lookup(g, &w->words, GW_TOKEN_IDS);
    if (w->types.data)
        x = gw_add(g, x, gw_lookup(g, &w->types, GW_TYPE_IDS));
    x = gw_add(g, x, gw_lookup(g, &w->positions, GW_POSITIONS));
    return gw_layer_norm(g, x, &w->norm);
}

/* x = norm(x + attend(x)), then x = norm(x + feed_forward(x)). */
static gw_value encode(gw_graph *g, const gw_architecture *model, const layer *w, gw_value x)
{
    int32_t head_size = model->width / model->heads;
    gw_value h = gw_self_attention(g, gw_linear(g, x, &w->qkv), model->heads, 1 / sqrtf((float)head_size), false);
    x = gw_layer_norm(g, gw_add(g, x, gw_linear(g, h, &w->attention_out)), &w->attention_norm);

    h = gw_activate(g, gw_linear(g, x, &w->up), model->activation);
    return gw_layer_norm(g, gw_add(g, x, gw_linear(g, h, &w->down)), &w->output_norm);
}

static gw_value classify(gw_graph *g, const head *w, gw_value x)
{
    gw_value first = gw_pool_tokens(g, x, (const gw_pooling[]){GW_POOL_FIRST}, 1, false);
    return gw_linear(g, gw_activate(g, gw_linear(g, first, &w->hidden), w->activation), &w->out);
}

/* ---- Its weights ---- */

static embeddings read_embeddings(gw_weight_reader *r, const gw_architecture *model, const char *prefix)
{
    embeddings w = {0};
    gw_weights_enter(r, "%sembeddings.", prefix);
    w.words = gw_read_matrix(r, "word_embeddings", model->vocabulary_size, model->width);
    w.positions = gw_read_matrix(r, "position_embeddings", model->positions, model->width);
    if (model->token_types)
        w.types = gw_read_matrix(r, "token_type_embeddings", model->token_types, model->width);
    w.norm = gw_read_norm(r, "LayerNorm", model->width, model->norm_epsilon);
    return w;
}

static layer read_layer(gw_weight_reader *r, const gw_architecture *model, const char *prefix, int32_t index)
{
    const naming *names = ((const dialect *)model->family->dialect)->names;
    layer w;
    gw_weights_enter(r, "%s%s.%d.", prefix, names->stack, index);
    w.qkv = gw_read_stacked(r, names->qkv, GW_COUNT(names->qkv), model->width, model->width, true);
    w.attention_out = gw_read_linear(r, names->attention_out, model->width, model->width, true);
    w.attention_norm = gw_read_norm(r, names->attention_norm, model->width, model->norm_epsilon);
    w.up = gw_read_linear(r, names->up, model->feed_forward_width, model->width, true);
    w.down = gw_read_linear(r, names->down, model->width, model->feed_forward_width, true);
    w.output_norm = gw_read_norm(r, names->output_norm, model->width, model->norm_epsilon);
    return w;
}

static head read_head(gw_weight_reader *r, const gw_architecture *model, const char *prefix)
{
    const dialect *d = model->family->dialect;
    head w = {.activation = d->head_activation};
    gw_weights_enter(r, "%s", d->head_hidden_in_encoder ? prefix : "");
    w.hidden = gw_read_linear(r, d->head_hidden, model->width, model->width, true);
    gw_weights_enter(r, "%s", "");
    w.out = gw_read_linear(r, d->head_out, model->labels, model->width, true);
    return w;
}

/* Tensor names cannot tell: a head that labels tokens is called "classifier" too. */
static bool has_sequence_head(gw_weight_reader *r, const gw_architecture *model, gw_error *why_not)
{
    const dialect *d = model->family->dialect;
    gw_weights_enter(r, "%s", "");
    if (model->class_name && !strstr(model->class_name, "ForSequenceClassification"))
        gw_error_set(why_not, "config.json says that it is a %s", model->class_name);
    else if (!gw_weights_have(r, d->head_out))
        gw_error_set(why_not, "its weights lack the tensor \"%s.weight\"", d->head_out);
    else if (model->labels == 0)
        gw_error_set(why_not, "config.json gives it no labels");
    else
        return true;
    return false;
}

static gw_status record(const gw_architecture *model, gw_weight_reader *r, gw_graph *g, gw_network *out)
{
    const char *prefix = ((const dialect *)model->family->dialect)->prefix;
    gw_weights_enter(r, "%s", prefix);
    if (!gw_weights_have(r, "embeddings.word_embeddings") && !gw_weights_have(r, "embeddings.position_embeddings"))
        prefix = "";

    embeddings tables = read_embeddings(r, model, prefix);
    GW_TRY(r->status);
    gw_value x = embed(g, &tables);
    for (int32_t i = 0; i < model->layers; i++) {
        layer weights = read_layer(r, model, prefix, i);
        GW_TRY(r->status);
        x = encode(g, model, &weights, x);
    }
    out->hidden_states = x;

    out->classifies = has_sequence_head(r, model, &out->no_head);
    if (out->classifies) {
        head weights = read_head(r, model, prefix);
        GW_TRY(r->status);
        out->logits = classify(g, &weights, x);
    }
    return GW_OK;
}

/* ---- Its config.json ---- */

/* The defaults are those of transformers' config classes. */
static gw_status read_sizes(const json_object *config, const dialect *d, gw_architecture *out, gw_error *err)
{
    const naming *names = d->names;
    GW_TRY(gw_config_size(config, names->layers, d->default_layers, GW_MAX_LAYERS, &out->layers, err));
    GW_TRY(gw_config_size(config, names->width, 768, GW_MAX_WIDTH, &out->width, err));
    GW_TRY(gw_config_size(config, names->heads, 12, GW_MAX_HEADS, &out->heads, err));
    GW_TRY(gw_config_aliases(config, &out->layers, &out->width, &out->heads, err));
    GW_TRY(gw_config_size(config, names->feed_forward_width, 3072, GW_MAX_WIDTH, &out->feed_forward_width, err));
    GW_TRY(gw_config_size(config, "max_position_embeddings", 512, GW_MAX_POSITIONS, &out->positions, err));
    GW_TRY(gw_json_get_int32(config, "vocab_size", GW_REQUIRED, 1, GW_MAX_TABLE_ROWS, &out->vocabulary_size, err));
    if (names->token_types)
        GW_TRY(gw_config_size(config, names->token_types, 2, GW_MAX_TABLE_ROWS, &out->token_types, err));
    return gw_config_divides(names->width, out->width, names->heads, out->heads, err);
}

static gw_status configure(const json_object *config, gw_architecture *out, gw_error *err)
{
    static const char *const unsupported[] = {"is_decoder", "is_causal", "add_cross_attention", NULL};
    const dialect *d = out->family->dialect;
    GW_TRY(gw_config_refuse(config, unsupported, err));
    GW_TRY(gw_config_expect(config, "position_embedding_type", "absolute", err));
    GW_TRY(read_sizes(config, d, out, err));

    out->activation = GW_GELU;
    GW_TRY(gw_config_activation(config, d->names->activation, &out->activation, err));
    out->norm_epsilon = 1e-12f;
    if (d->names->norm_epsilon)
        GW_TRY(gw_config_epsilon(config, d->names->norm_epsilon, 1e-12, &out->norm_epsilon, err));

    if (d->from_fairseq) {
        out->unplaced_id = 1;
        GW_TRY(gw_json_get_int32(config, "pad_token_id", GW_OPTIONAL, 0, GW_MAX_POSITIONS, &out->unplaced_id, err));
        out->first_position = out->unplaced_id + 1;
        out->doubles_separator = true;
    }
    out->max_tokens = out->positions - out->first_position;
    if (out->max_tokens < 1)
        return GW_FAIL(err, GW_BAD_FILE, "\"max_position_embeddings\" is %d, but positions start at %d", out->positions,
                       out->first_position);
    return GW_OK;
}

const gw_family gw_bert = {"bert", &bert, configure, record};
const gw_family gw_distilbert = {"distilbert", &distilbert, configure, record};
const gw_family gw_roberta = {"roberta", &roberta, configure, record};
const gw_family gw_xlm_roberta = {"xlm-roberta", &roberta, configure, record};
const gw_family gw_camembert = {"camembert", &roberta, configure, record};
