/* The families of models. config.json's model_type picks one, and it records the model's layers in a graph. */
#pragma once

#include "formats/config.h"
#include "models/weights.h"

typedef struct gw_family gw_family;

/* The encoder of a model that takes speech. */
typedef struct gw_speech_architecture {
    int32_t bins, frames; /* of a window's features, which give frames / 2 tokens; 0: the model takes no speech */
    int32_t heads, feed_forward_width;
    bool english_only;
    const gw_cross_head *alignment_heads; /* generation_config.json's, or else all of the decoder's later half */
    int32_t alignment_head_count;
} gw_speech_architecture;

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

    /* The sizes above are then the decoder's, and max_tokens is the limit of each stack. */
    bool generates;
    int32_t encoder_layers; /* 0: there is only a decoder */
    bool untied;            /* the checkpoint must hold a vocabulary layer of its own */
    bool prefers_bf16;
    gw_speech_architecture speech;
    union {
        struct {
            bool scales_by_head_size, scales_by_layer;
        } gpt2;
        struct {
            int32_t head_size, buckets, max_distance;
            bool gated, scales_output;
        } t5;
        struct {
            int32_t encoder_heads, encoder_feed_forward_width;
            bool scales_embeddings;
        } bart;
    };

    /* A token's position counts from first_position. Unless unplaced_id is -1, tokens with that id are not counted,
     * and take the position before the first. */
    int32_t first_position, unplaced_id;
    bool doubles_separator; /* a pair is "<s> a </s> </s> b </s>", not "[CLS] a [SEP] b [SEP]" */

    int32_t labels;
    const char **label_names;
    bool multi_label;
} gw_architecture;

/* Whether a generating model's input goes to an encoder, and is not its decoder's prompt. */
static inline bool gw_has_source_text(const gw_architecture *model)
{
    return model->encoder_layers > 0 && !model->speech.frames;
}

/* What a family leaves in the graph. */
typedef struct gw_network {
    gw_value hidden_states; /* of the encoder, if there is one */
    gw_value next_token_logits;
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

extern const gw_family gw_bert, gw_distilbert, gw_roberta, gw_xlm_roberta, gw_camembert, gw_gpt2, gw_t5, gw_bart,
    gw_whisper;

/* Reads dir/config.json. Release the result even after a failure. */
gw_status gw_architecture_read(const char *dir, gw_architecture *out, gw_error *err);
void gw_architecture_release(gw_architecture *architecture);

/* Names the labels "LABEL_0" and so on, as transformers does where it is given no names. */
gw_status gw_number_labels(gw_architecture *architecture, int32_t count, gw_error *err);

/* A member from 1 to `highest`, or `usual` where it is absent. */
gw_status gw_config_size(const json_object *config, const char *key, int32_t usual, int32_t highest, int32_t *out,
                         gw_error *err);
/* In transformers, BERT's names for these sizes override a family's own. */
gw_status gw_config_aliases(const json_object *config, int32_t *layers, int32_t *width, int32_t *heads, gw_error *err);
gw_status gw_config_epsilon(const json_object *config, const char *key, double usual, float *out, gw_error *err);
gw_status gw_config_divides(const char *width_key, int32_t width, const char *heads_key, int32_t heads, gw_error *err);

/* What all generating families read. Refuses a model that was saved with another kind of head. */
gw_status gw_config_generator(const json_object *config, gw_architecture *out, gw_error *err);

/* One of transformers' names, such as "gelu_new". An absent member leaves *out as it was. */
gw_status gw_config_activation(const json_object *config, const char *key, gw_activation *out, gw_error *err);
gw_status gw_activation_named(const char *key, const char *name, gw_activation *out, gw_error *err);
