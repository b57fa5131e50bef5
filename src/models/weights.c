#include "models/weights.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

static gw_tensor read_weight(gw_weight_reader *reader, const char *layer, int64_t rows, int64_t columns,
                             bool transposed)
{
    gw_tensor tensor = {0};
    tensor_name name = name_of(reader, layer, "weight");
    if (reader->status == GW_OK)
        reader->status =
            gw_checkpoint_get_matrix(reader->checkpoint, name.text, rows, columns, transposed, &tensor, reader->err);
    reader->parameters += tensor.rows * tensor.columns;
    return tensor;
}

gw_tensor gw_read_matrix(gw_weight_reader *reader, const char *layer, int64_t rows, int64_t columns)
{
    return read_weight(reader, layer, rows, columns, false);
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
    return gw_read_stacked(reader, &layer, 1, out, in, bias);
}

gw_linear_weights gw_read_stacked(gw_weight_reader *reader, const char *const *layers, int32_t count, int64_t out,
                                  int64_t in, bool bias)
{
    gw_linear_weights linear = {.parts = count};
    for (int32_t i = 0; i < count; i++) {
        linear.weight[i] = gw_read_matrix(reader, layers[i], out, in);
        if (bias)
            linear.bias[i] = read_vector(reader, layers[i], "bias", out);
    }
    return linear;
}

gw_linear_weights gw_read_conv1d(gw_weight_reader *reader, const char *layer, int64_t out, int64_t in)
{
    const gw_tensor weight = read_weight(reader, layer, out, in, true);
    return (gw_linear_weights){.parts = 1, .weight = {weight}, .bias = {read_vector(reader, layer, "bias", out)}};
}

gw_linear_weights gw_read_convolution(gw_weight_reader *reader, const char *layer, int64_t out, int64_t in)
{
    gw_tensor weight = read_part(reader, layer, "weight", (gw_shape){.rank = 3, .sizes = {out, in, GW_TAPS}});
    weight.rows = out;
    weight.columns = in * GW_TAPS;
    return (gw_linear_weights){
        .parts = 1, .weight = {weight}, .bias = {read_vector(reader, layer, "bias", out)}, .never_rounded = true};
}

gw_norm_weights gw_read_rms_norm(gw_weight_reader *reader, const char *layer, int64_t width, float epsilon)
{
    return (gw_norm_weights){.gain = read_vector(reader, layer, "weight", width), .epsilon = epsilon, .rms = true};
}

gw_tensor gw_read_any_matrix(gw_weight_reader *reader, const char *const *layers, int64_t rows, int64_t columns)
{
    const char *const *layer = layers;
    while (*layer && !gw_weights_have(reader, *layer))
        layer++;
    return gw_read_matrix(reader, *layer ? *layer : layers[0], rows, columns);
}

static bool same_bytes(const void *a, const void *b, int64_t count, gw_dtype dtype)
{
    return a == b || memcmp(a, b, (size_t)(count * gw_dtype_size(dtype))) == 0;
}

/* Of two matrices of one shape. */
static bool stored_alike(const gw_tensor *a, const gw_tensor *b)
{
    const gw_stored_scales left = a->scales, right = b->scales;
    const int64_t scales = left.row_stride ? a->rows : left.column_stride ? a->columns : 1;
    return a->dtype == b->dtype && left.dtype == right.dtype && left.row_stride == right.row_stride &&
           left.column_stride == right.column_stride && same_bytes(left.data, right.data, scales, left.dtype) &&
           same_bytes(a->data, b->data, a->rows * a->columns, a->dtype);
}

gw_tensor gw_read_tied(gw_weight_reader *reader, const char *layer, bool required, const gw_tensor *shared)
{
    if (!required && !gw_weights_have(reader, layer))
        return *shared;
    const gw_tensor own = gw_read_matrix(reader, layer, shared->rows, shared->columns);
    if (reader->status != GW_OK || !stored_alike(&own, shared))
        return own;
    reader->parameters -= own.rows * own.columns;
    return *shared;
}

gw_tensor gw_read_optional_row(gw_weight_reader *reader, const char *name, int64_t columns)
{
    gw_tensor row = {0};
    const gw_shape shape = {.rank = 2, .sizes = {1, columns}};
    if (reader->status == GW_OK && gw_checkpoint_has(reader->checkpoint, name))
        reader->status = gw_checkpoint_get(reader->checkpoint, name, &shape, &row, reader->err);
    return row;
}
