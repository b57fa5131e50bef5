#include "models/weights.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct tensor_name {
    char text[GW_TENSOR_NAME_BYTES];
} tensor_name;

static tensor_name name_of(const gw_weight_reader *reader, const char *layer, const char *part)
{
    tensor_name name;
    (void)snprintf(name.text, sizeof name.text, "%s%s.%s", reader->scope, layer, part);
    return name;
}

static bool has_part(const gw_weight_reader *reader, const char *layer, const char *part)
{
    tensor_name name = name_of(reader, layer, part);
    return gw_checkpoint_has(reader->checkpoint, name.text);
}

static gw_tensor read_part(gw_weight_reader *reader, const char *layer, const char *part, gw_shape shape)
{
    gw_tensor tensor = {0};
    tensor_name name = name_of(reader, layer, part);
    if (reader->status == GW_OK)
        reader->status = gw_checkpoint_get(reader->checkpoint, name.text, &shape, &tensor, reader->err);
    reader->parameters += tensor.rows * tensor.columns;
    return tensor;
}

static gw_tensor read_vector(gw_weight_reader *reader, const char *layer, const char *part, int64_t width)
{
    return read_part(reader, layer, part, (gw_shape){.rank = 1, .sizes = {width}});
}

void gw_weights_enter(gw_weight_reader *reader, const char *scope_format, ...)
{
    va_list arguments;
    va_start(arguments, scope_format);
    (void)vsnprintf(reader->scope, sizeof reader->scope, scope_format, arguments);
    va_end(arguments);
}

bool gw_weights_have(const gw_weight_reader *reader, const char *layer)
{
    return has_part(reader, layer, "weight");
}

gw_tensor gw_read_matrix(gw_weight_reader *reader, const char *layer, int64_t rows, int64_t columns)
{
    return read_part(reader, layer, "weight", (gw_shape){.rank = 2, .sizes = {rows, columns}});
}

gw_norm_weights gw_read_norm(gw_weight_reader *reader, const char *layer, int64_t width, float epsilon)
{
    /* Checkpoints that came from TensorFlow keep its names. */
    gw_norm_weights norm = {.epsilon = epsilon};
    norm.gain = read_vector(reader, layer, has_part(reader, layer, "gamma") ? "gamma" : "weight", width);
    norm.shift = read_vector(reader, layer, has_part(reader, layer, "beta") ? "beta" : "bias", width);
    return norm;
}

gw_linear_weights gw_read_linear(gw_weight_reader *reader, const char *layer, int64_t out, int64_t in, bool bias)
{
    if (bias)
        return gw_read_stacked(reader, &layer, 1, out, in);
    return (gw_linear_weights){.parts = 1, .weight = {gw_read_matrix(reader, layer, out, in)}};
}

gw_linear_weights gw_read_stacked(gw_weight_reader *reader, const char *const *layers, int32_t count, int64_t out,
                                  int64_t in)
{
    gw_linear_weights linear = {.parts = count};
    for (int32_t i = 0; i < count; i++) {
        linear.weight[i] = gw_read_matrix(reader, layers[i], out, in);
        linear.bias[i] = read_vector(reader, layers[i], "bias", out);
    }
    return linear;
}
