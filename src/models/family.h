/* The families of models. config.json's model_type picks one, and it records the model's layers in a graph. */
#pragma once

#include "formats/config.h"
#include "models/weights.h"

typedef struct gw_family gw_family;

/* What config.json says, in the same words for every family. */
typedef struct gw_architecture {
    gw_arena strings;
    const gw_family *family;
    const char *class_name; /* the transformers class that saved the model, or NULL */
    int32_t layers, width, heads, feed_forward_width;
    int32_t vocabulary_size, positions;
    int32_t token_types; /* 0: the model has no table for them */
    int32_t max_tokens;
    gw_activation activation;
    float norm_epsilon;

    /* A token's position counts from first_position. Unless unplaced_id is -1, tokens with that id are not counted,
     * and take the position before the first. */
    int32_t first_position, unplaced_id;
    bool doubles_separator; /* a pair is "<s> a </s> </s> b </s>", not "[CLS] a [SEP] b [SEP]" */

    int32_t labels;
    const char **label_names;
    bool multi_label;
} gw_architecture;

/* What a family leaves in the graph. */
typedef struct gw_network {
    gw_value hidden_states;
    bool classifies;
    gw_value logits;
    gw_error no_head; /* why it does not classify */
} gw_network;

struct gw_family {
    const char *model_type;
    const void *dialect; /* tells apart the families that share their functions */
    gw_status (*configure)(const json_object *config, gw_architecture *out, gw_error *err);
    gw_status (*record)(const gw_architecture *model, gw_weight_reader *weights, gw_graph *graph, gw_network *out);
};

extern const gw_family gw_bert, gw_distilbert, gw_roberta, gw_xlm_roberta, gw_camembert;

/* Reads dir/config.json. Release the result even after a failure. */
gw_status gw_architecture_read(const char *dir, gw_architecture *out, gw_error *err);
void gw_architecture_release(gw_architecture *architecture);

/* Names the labels "LABEL_0" and so on, as transformers does where it is given no names. */
gw_status gw_number_labels(gw_architecture *architecture, int32_t count, gw_error *err);

/* One of transformers' names, such as "gelu_new". An absent member leaves *out as it was. */
gw_status gw_config_activation(const json_object *config, const char *key, gw_activation *out, gw_error *err);
