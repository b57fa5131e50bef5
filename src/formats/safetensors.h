/* The tensors of a folder's model.safetensors, or of the shards that model.safetensors.index.json lists. */
#pragma once

#include "base/status.h"
#include "base/tensor.h"

typedef struct gw_checkpoint gw_checkpoint;

enum { GW_MAX_RANK = 8 };

typedef struct gw_shape {
    int32_t rank;
    int64_t sizes[GW_MAX_RANK];
} gw_shape;

/* Maps the files, and checks every header entry against them. */
gw_status gw_checkpoint_open(const char *dir, gw_checkpoint **out, gw_error *err);
void gw_checkpoint_close(gw_checkpoint *checkpoint);

bool gw_checkpoint_has(const gw_checkpoint *checkpoint, const char *name);

/* A view that lasts until the checkpoint is closed; its columns are the last dimension. The tensor must have `shape`,
 * and be F32, F16 or BF16. */
gw_status gw_checkpoint_get(const gw_checkpoint *checkpoint, const char *name, const gw_shape *shape, gw_tensor *out,
                            gw_error *err);

/* As gw_checkpoint_get() for a matrix that may also be F8_E4M3, with the scales that are stored under its name followed
 * by "_scale" or "_scale_inv". A `transposed` one is stored as [columns, rows]. */
gw_status gw_checkpoint_get_matrix(const gw_checkpoint *checkpoint, const char *name, int64_t rows, int64_t columns,
                                   bool transposed, gw_tensor *out, gw_error *err);

bool gw_checkpoint_has_e4m3(const gw_checkpoint *checkpoint);

/* The type of the largest F32, F16 or BF16 tensor, apart from scales. */
gw_dtype gw_checkpoint_dtype(const gw_checkpoint *checkpoint);
