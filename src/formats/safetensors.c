/* A file is the header's size in 8 little-endian bytes, a JSON header, and the tensors' bytes with no gaps. */
#include "formats/safetensors.h"

#include "base/memory.h"
#include "formats/file.h"
#include "formats/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE_FIELD_BYTES = 8, MAX_HEADER_BYTES = 100000000, MAX_SHARDS = 1024, SHAPE_TEXT_BYTES = 24 * GW_MAX_RANK };
enum { COMPANION_NAME_BYTES = 512 };

#define WHOLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
#define DOWNLOAD_AGAIN "delete it and download it again"

typedef struct entry {
    const char *name, *path, *type_name;
    const char *data;
    int64_t begin, end; /* counted from the end of the header */
    gw_shape shape;
    gw_dtype dtype; /* GW_DTYPE_AUTO for the types that no model here computes with */
} entry;

struct gw_checkpoint {
    gw_path path; /* of the one file, or of the index */
    gw_arena strings;
    gw_file *files;
    size_t file_count, file_capacity;
    entry *entries; /* sorted by name, once every file is read */
    size_t entry_count, entry_capacity;
};

static gw_dtype dtype_named(const char *name)
{
    if (strcmp(name, "F32") == 0)
        return GW_F32;
    if (strcmp(name, "F16") == 0)
        return GW_F16;
    if (strcmp(name, "F8_E4M3") == 0)
        return GW_E4M3;
    return strcmp(name, "BF16") == 0 ? GW_BF16 : GW_DTYPE_AUTO;
}

static gw_status read_sizes(const json_object *object, const char *key, int32_t room, int64_t *sizes, int32_t *count,
                            gw_error *err)
{
    json_object *list = NULL;
    GW_TRY(gw_json_get(object, key, GW_REQUIRED, json_type_array, &list, err));
    if (json_object_array_length(list) > (size_t)room)
        return GW_FAIL(err, GW_BAD_FILE, "\"%s\" has more than %d numbers", key, room);
    *count = (int32_t)json_object_array_length(list);
    for (int32_t i = 0; i < *count; i++) {
        const json_object *item = json_object_array_get_idx(list, (size_t)i);
        sizes[i] = json_object_get_int64(item);
        if (!json_object_is_type(item, json_type_int) || sizes[i] < 0)
            return GW_FAIL(err, GW_BAD_FILE, "\"%s\" must hold whole numbers from 0", key);
    }
    return GW_OK;
}

static bool bytes_fit_shape(const entry *tensor)
{
    int64_t bytes = gw_dtype_size(tensor->dtype);
    for (int32_t i = 0; i < tensor->shape.rank; i++)
        if (__builtin_mul_overflow(bytes, tensor->shape.sizes[i], &bytes))
            return false;
    return bytes == tensor->end - tensor->begin;
}

static gw_status read_entry(const json_object *object, entry *out, gw_error *err)
{
    int64_t offsets[2] = {0};
    int32_t offset_count = 0;
    GW_TRY(gw_json_get_string(object, "dtype", GW_REQUIRED, &out->type_name, err));
    GW_TRY(read_sizes(object, "shape", GW_MAX_RANK, out->shape.sizes, &out->shape.rank, err));
    GW_TRY(read_sizes(object, "data_offsets", 2, offsets, &offset_count, err));
    if (offset_count != 2 || offsets[0] > offsets[1])
        return GW_FAIL(err, GW_BAD_FILE, "\"data_offsets\" must be a start and an end, in that order");
    out->begin = offsets[0];
    out->end = offsets[1];
    out->dtype = dtype_named(out->type_name);
    if (out->dtype != GW_DTYPE_AUTO && !bytes_fit_shape(out))
        return GW_FAIL(err, GW_BAD_FILE, "its %" PRId64 " bytes do not match its shape and type",
                       out->end - out->begin);
    return GW_OK;
}

static gw_status add_entry(gw_checkpoint *checkpoint, const char *name, const json_object *object, gw_error *err)
{
    entry tensor = {0};
    gw_status status = read_entry(object, &tensor, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "tensor \"%s\"", name);
        return status;
    }
    tensor.name = gw_arena_copy(&checkpoint->strings, name, strlen(name));
    tensor.type_name = gw_arena_copy(&checkpoint->strings, tensor.type_name, strlen(tensor.type_name));
    if (!tensor.name || !tensor.type_name ||
        !gw_reserve((void *)&checkpoint->entries, &checkpoint->entry_capacity, checkpoint->entry_count + 1,
                    sizeof tensor))
        return GW_OUT_OF_MEMORY(err);
    checkpoint->entries[checkpoint->entry_count++] = tensor;
    return GW_OK;
}

static gw_status add_entries(gw_checkpoint *checkpoint, json_object *header, gw_error *err)
{
    json_object_iter member;
    json_object_object_foreachC(header, member)
    {
        if (strcmp(member.key, "__metadata__") != 0)
            GW_TRY(add_entry(checkpoint, member.key, member.val, err));
    }
    return GW_OK;
}

static int by_place(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const entry *)left)->name, ((const entry *)right)->name);
}

static gw_status check_layout(entry *entries, size_t count, size_t data_start, size_t file_size, gw_error *err)
{
    qsort(entries, count, sizeof *entries, by_place);
    int64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        if (entries[i].begin != end)
            return GW_FAIL(err, GW_BAD_FILE, "tensor \"%s\" %s the one before it", entries[i].name,
                           entries[i].begin < end ? "overlaps" : "leaves a gap after");
        end = entries[i].end;
    }
    size_t described = data_start + (size_t)end;
    if (described != file_size)
        return GW_FAIL(err, GW_BAD_FILE, "%s: it has %zu bytes, and its header describes %zu; " DOWNLOAD_AGAIN,
                       described > file_size ? "is cut off" : "is too long", file_size, described);
    return GW_OK;
}

static gw_status find_header(const gw_file *file, size_t *header_size, gw_error *err)
{
    if (file->size <= SIZE_FIELD_BYTES)
        return GW_FAIL(err, GW_BAD_FILE, "is cut off: it has only %zu bytes; " DOWNLOAD_AGAIN, file->size);
    uint64_t size = 0;
    for (int i = SIZE_FIELD_BYTES - 1; i >= 0; i--)
        size = (size << 8U) | (unsigned char)file->data[i];
    bool opens_json = file->data[SIZE_FIELD_BYTES] == '{' || file->data[SIZE_FIELD_BYTES] == ' ';
    if (!opens_json && memcmp(file->data, "PK\3\4", 4) == 0)
        return GW_FAIL(err, GW_BAD_FILE,
                       "is a zip archive, as PyTorch saves, not a safetensors file; convert it, since renaming it is "
                       "not enough");
    if (size > MAX_HEADER_BYTES || !opens_json)
        return GW_FAIL(err, GW_BAD_FILE, "does not begin as a safetensors file does; " DOWNLOAD_AGAIN);
    if (size > file->size - SIZE_FIELD_BYTES)
        return GW_FAIL(err, GW_BAD_FILE, "is cut off: it has %zu bytes, and ends inside its header; " DOWNLOAD_AGAIN,
                       file->size);
    *header_size = size;
    return GW_OK;
}

static gw_status index_file(gw_checkpoint *checkpoint, const gw_file *file, const char *path, gw_error *err)
{
    size_t header_size = 0;
    json_object *header = NULL;
    GW_TRY(find_header(file, &header_size, err));
    GW_TRY(gw_json_parse(file->data + SIZE_FIELD_BYTES, header_size, "its header", json_type_object, &header, err));
    size_t first = checkpoint->entry_count;
    gw_status status = add_entries(checkpoint, header, err);
    json_object_put(header);
    GW_TRY(status);
    if (checkpoint->entry_count == first)
        return GW_FAIL(err, GW_BAD_FILE, "holds no tensors");

    size_t data_start = SIZE_FIELD_BYTES + header_size;
    GW_TRY(check_layout(checkpoint->entries + first, checkpoint->entry_count - first, data_start, file->size, err));
    for (size_t i = first; i < checkpoint->entry_count; i++) {
        checkpoint->entries[i].path = path;
        checkpoint->entries[i].data = file->data + data_start + checkpoint->entries[i].begin;
    }
    return GW_OK;
}

static gw_status add_file(gw_checkpoint *checkpoint, const char *path, gw_error *err)
{
    const char *kept_path = gw_arena_copy(&checkpoint->strings, path, strlen(path));
    if (!kept_path || !gw_reserve((void *)&checkpoint->files, &checkpoint->file_capacity, checkpoint->file_count + 1,
                                  sizeof(gw_file)))
        return GW_OUT_OF_MEMORY(err);
    gw_file *file = &checkpoint->files[checkpoint->file_count];
    GW_TRY(gw_file_map(path, PTRDIFF_MAX, file, err));
    checkpoint->file_count++;
    gw_status status = index_file(checkpoint, file, kept_path, err);
    if (status != GW_OK)
        gw_error_prefix(err, "%s", path);
    return status;
}

/* Errors are the index's: the caller names it. */
static gw_status list_shards(const json_object *index, const char **shards, size_t *count, gw_error *err)
{
    json_object *weight_map = NULL;
    GW_TRY(gw_json_get(index, "weight_map", GW_REQUIRED, json_type_object, &weight_map, err));
    json_object_iter member;
    json_object_object_foreachC(weight_map, member)
    {
        const char *shard = "";
        GW_TRY(gw_json_get_string(weight_map, member.key, GW_REQUIRED, &shard, err));
        size_t known = 0;
        while (known < *count && strcmp(shards[known], shard) != 0)
            known++;
        if (known < *count)
            continue;
        if (!gw_path_stays_inside(shard))
            return GW_FAIL(err, GW_BAD_FILE, "the shard \"%s\" lies outside the model's folder", shard);
        if (*count == MAX_SHARDS)
            return GW_FAIL(err, GW_BAD_FILE, "lists more than %d shards", MAX_SHARDS);
        shards[(*count)++] = shard;
    }
    return *count ? GW_OK : GW_FAIL(err, GW_BAD_FILE, "lists no tensors");
}

static gw_status add_listed_shards(gw_checkpoint *checkpoint, const char *dir, const json_object *index, gw_error *err)
{
    const char *shards[MAX_SHARDS];
    size_t count = 0;
    gw_status status = list_shards(index, shards, &count, err);
    if (status != GW_OK) {
        gw_error_prefix(err, "%s", checkpoint->path.text);
        return status;
    }
    for (size_t i = 0; i < count; i++) {
        gw_path path;
        GW_TRY(gw_path_join(dir, shards[i], &path, err));
        if (!gw_file_exists(path.text))
            return GW_FAIL(err, GW_BAD_FILE, "%s: this shard is missing, though " INDEX_FILE " lists it; download it",
                           path.text);
        GW_TRY(add_file(checkpoint, path.text, err));
    }
    return GW_OK;
}

static gw_status explain_absence(const char *dir, gw_error *err)
{
    static const char *const other_forms[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                              "tf_model.h5",       "flax_model.msgpack",
                                              "model.onnx",        "onnx/model.onnx"};
    for (size_t i = 0; i < GW_COUNT(other_forms); i++)
        if (gw_folder_has(dir, other_forms[i]))
            return GW_FAIL(err, GW_BAD_FILE,
                           "%s: has %s but no " WHOLE_FILE ", and Godwit reads only safetensors; convert the model by "
                           "loading it with transformers (or sentence-transformers) and calling save_pretrained()",
                           dir, other_forms[i]);
    return GW_FAIL(err, GW_BAD_FILE, "%s: has neither " WHOLE_FILE " nor " INDEX_FILE "; download the weights", dir);
}

static gw_status add_files(gw_checkpoint *checkpoint, const char *dir, gw_error *err)
{
    GW_TRY(gw_path_join(dir, WHOLE_FILE, &checkpoint->path, err));
    if (gw_file_exists(checkpoint->path.text))
        return add_file(checkpoint, checkpoint->path.text, err);
    GW_TRY(gw_path_join(dir, INDEX_FILE, &checkpoint->path, err));
    if (!gw_file_exists(checkpoint->path.text))
        return explain_absence(dir, err);
    json_object *index = NULL;
    GW_TRY(gw_json_load(checkpoint->path.text, GW_CONFIG_MAX_BYTES, json_type_object, &index, err));
    gw_status status = add_listed_shards(checkpoint, dir, index, err);
    json_object_put(index);
    return status;
}

static gw_status sort_names(gw_checkpoint *checkpoint, gw_error *err)
{
    entry *entries = checkpoint->entries;
    qsort(entries, checkpoint->entry_count, sizeof *entries, by_name);
    for (size_t i = 1; i < checkpoint->entry_count; i++)
        if (by_name(&entries[i - 1], &entries[i]) == 0)
            return GW_FAIL(err, GW_BAD_FILE, "%s: tensor \"%s\" is also in %s; the shards must come from one save",
                           entries[i].path, entries[i].name, entries[i - 1].path);
    return GW_OK;
}

gw_status gw_checkpoint_open(const char *dir, gw_checkpoint **out, gw_error *err)
{
    *out = NULL;
    gw_checkpoint *checkpoint = gw_alloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return GW_OUT_OF_MEMORY(err);
    gw_status status = add_files(checkpoint, dir, err);
    if (status == GW_OK)
        status = sort_names(checkpoint, err);
    if (status == GW_OK)
        *out = checkpoint;
    else
        gw_checkpoint_close(checkpoint);
    return status;
}

void gw_checkpoint_close(gw_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        gw_file_close(&checkpoint->files[i]);
    gw_free(checkpoint->files);
    gw_free(checkpoint->entries);
    gw_arena_release(&checkpoint->strings);
    gw_free(checkpoint);
}

static const entry *find(const gw_checkpoint *checkpoint, const char *name)
{
    entry key = {.name = name};
    return bsearch(&key, checkpoint->entries, checkpoint->entry_count, sizeof key, by_name);
}

bool gw_checkpoint_has(const gw_checkpoint *checkpoint, const char *name)
{
    return find(checkpoint, name) != NULL;
}

static const char *shape_text(const gw_shape *shape, char text[SHAPE_TEXT_BYTES])
{
    size_t length = 0;
    text[0] = '\0';
    for (int32_t i = 0; i < shape->rank; i++)
        length +=
            (size_t)snprintf(text + length, SHAPE_TEXT_BYTES - length, "%s%" PRId64, i ? ", " : "", shape->sizes[i]);
    return text;
}

static int64_t element_count(const entry *tensor)
{
    return (tensor->end - tensor->begin) / gw_dtype_size(tensor->dtype);
}

static gw_status view_tensor(const gw_checkpoint *checkpoint, const char *name, const gw_shape *shape, bool takes_e4m3,
                             gw_tensor *out, gw_error *err)
{
    const entry *tensor = find(checkpoint, name);
    if (!tensor)
        return GW_FAIL(err, GW_BAD_FILE,
                       "%s: tensor \"%s\" is missing; check that the weights are whole, and belong with config.json",
                       checkpoint->path.text, name);
    if (tensor->dtype == GW_DTYPE_AUTO || (tensor->dtype == GW_E4M3 && !takes_e4m3))
        return GW_FAIL(err, GW_UNSUPPORTED, "%s: tensor \"%s\" is %s; save %s in F32, F16 or BF16%s", tensor->path,
                       name, tensor->type_name, takes_e4m3 ? "the model" : "it",
                       takes_e4m3 ? ", or in F8_E4M3 with scales" : "");
    if (tensor->shape.rank != shape->rank ||
        memcmp(tensor->shape.sizes, shape->sizes, (size_t)shape->rank * sizeof shape->sizes[0]) != 0) {
        char found[SHAPE_TEXT_BYTES];
        char needed[SHAPE_TEXT_BYTES];
        return GW_FAIL(err, GW_BAD_FILE,
                       "%s: tensor \"%s\" has shape [%s], and config.json implies [%s]; the two files must come from "
                       "one model",
                       tensor->path, name, shape_text(&tensor->shape, found), shape_text(shape, needed));
    }
    int64_t elements = element_count(tensor);
    int64_t columns = shape->rank ? shape->sizes[shape->rank - 1] : 1;
    *out = (gw_tensor){.data = tensor->data,
                       .rows = columns ? elements / columns : 0,
                       .columns = columns,
                       .dtype = tensor->dtype,
                       .mapped = true};
    return GW_OK;
}

gw_status gw_checkpoint_get(const gw_checkpoint *checkpoint, const char *name, const gw_shape *shape, gw_tensor *out,
                            gw_error *err)
{
    return view_tensor(checkpoint, name, shape, false, out, err);
}

static const entry *find_companion(const gw_checkpoint *checkpoint, const char *name, const char *suffix)
{
    char whole[COMPANION_NAME_BYTES];
    (void)snprintf(whole, sizeof whole, "%s%s", name, suffix);
    return find(checkpoint, whole);
}

static bool has_shape(const entry *tensor, int64_t rows, int64_t columns)
{
    return tensor->shape.rank == 2 && tensor->shape.sizes[0] == rows && tensor->shape.sizes[1] == columns;
}

/* Scales of two dimensions broadcast over the matrix as it is stored. A list has one for each output channel. */
static gw_status attach_scales(gw_tensor *matrix, const entry *scales, gw_error *err)
{
    const bool flipped = matrix->transposed;
    const int64_t count = element_count(scales), rows = matrix->rows, columns = matrix->columns;
    matrix->scales = (gw_stored_scales){.data = scales->data, .dtype = scales->dtype};
    if (count == 1)
        return GW_OK;
    matrix->scales.row_stride =
        (scales->shape.rank == 1 && count == rows) || has_shape(scales, flipped ? 1 : rows, flipped ? rows : 1);
    matrix->scales.column_stride = has_shape(scales, flipped ? columns : 1, flipped ? 1 : columns);
    if (count > 1 && (matrix->scales.row_stride || matrix->scales.column_stride))
        return GW_OK;
    char found[SHAPE_TEXT_BYTES];
    return GW_FAIL(err, GW_UNSUPPORTED,
                   "%s: tensor \"%s\" has shape [%s]; Godwit takes one scale, or one for each of the %" PRId64
                   " output channels, and no block or group scales",
                   scales->path, scales->name, shape_text(&scales->shape, found), rows);
}

static gw_status require_finite(const entry *scales, gw_error *err)
{
    for (int64_t i = 0; i < element_count(scales); i++) {
        float scale;
        gw_widen(&scale, scales->data + i * gw_dtype_size(scales->dtype), scales->dtype, 1);
        if (!isfinite(scale))
            return GW_FAIL(err, GW_BAD_FILE, "%s: tensor \"%s\" holds %g, and a scale must be finite", scales->path,
                           scales->name, scale);
    }
    return GW_OK;
}

static gw_status require_no_zero_point(const entry *zero_point, gw_error *err)
{
    for (int64_t i = 0; zero_point && i < zero_point->end - zero_point->begin; i++)
        if (zero_point->data[i] != 0)
            return GW_FAIL(err, GW_UNSUPPORTED, "%s: tensor \"%s\" is not zero, and Godwit takes only symmetric FP8",
                           zero_point->path, zero_point->name);
    return GW_OK;
}

gw_status gw_checkpoint_get_matrix(const gw_checkpoint *checkpoint, const char *name, int64_t rows, int64_t columns,
                                   bool transposed, gw_tensor *out, gw_error *err)
{
    const gw_shape shape = {.rank = 2, .sizes = {transposed ? columns : rows, transposed ? rows : columns}};
    GW_TRY(view_tensor(checkpoint, name, &shape, true, out, err));
    out->rows = rows;
    out->columns = columns;
    out->transposed = transposed;
    if (out->dtype != GW_E4M3)
        return GW_OK;

    /* Despite its name, the second multiplies too: it is the inverse of the scale that the values were stored at. */
    const entry *scales = find_companion(checkpoint, name, "_scale");
    if (!scales)
        scales = find_companion(checkpoint, name, "_scale_inv");
    if (!scales)
        return GW_FAIL(err, GW_BAD_FILE, "%s: tensor \"%s\" is F8_E4M3, but has no \"%s_scale\" or \"..._scale_inv\"",
                       checkpoint->path.text, name, name);
    gw_tensor checked;
    GW_TRY(gw_checkpoint_get(checkpoint, scales->name, &scales->shape, &checked, err));
    GW_TRY(attach_scales(out, scales, err));
    GW_TRY(require_finite(scales, err));
    return require_no_zero_point(find_companion(checkpoint, name, "_zero_point"), err);
}

bool gw_checkpoint_has_e4m3(const gw_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->entry_count; i++)
        if (checkpoint->entries[i].dtype == GW_E4M3)
            return true;
    return false;
}

gw_dtype gw_checkpoint_dtype(const gw_checkpoint *checkpoint)
{
    gw_dtype dtype = GW_F32;
    int64_t largest = 0;
    for (size_t i = 0; i < checkpoint->entry_count; i++) {
        const entry *tensor = &checkpoint->entries[i];
        const bool is_wide = tensor->dtype != GW_DTYPE_AUTO && tensor->dtype != GW_E4M3;
        if (is_wide && !strstr(tensor->name, "weight_scale") && tensor->end - tensor->begin > largest) {
            largest = tensor->end - tensor->begin;
            dtype = tensor->dtype;
        }
    }
    return dtype;
}
