#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_embedding_problem *embedding = &problem->embedding;
    GW_TRY(gw_require_size("rows", embedding->rows, err));
    GW_TRY(gw_require_size("width", embedding->width, err));
    if (embedding->lookups < 1 || embedding->lookups > GW_MAX_LOOKUPS)
        return GW_FAIL(err, GW_INVALID, "lookups is %d, but must be from 1 to %d", embedding->lookups, GW_MAX_LOOKUPS);
    for (int i = 0; i < embedding->lookups; i++) {
        GW_TRY(gw_require_matrix_or_e4m3("a table", embedding->tables[i], embedding->width, err));
        GW_TRY(gw_require_present("a table's list of indices", embedding->indices[i], err));
    }
    GW_TRY(gw_require_matrix("y", embedding->y, embedding->width, err));
    if (embedding->norm.gain && embedding->y_moments)
        return GW_FAIL(err, GW_INVALID, "y_moments cannot be taken after a norm");
    if (embedding->norm.gain || embedding->norm.shift)
        return gw_require_layer_norm(&embedding->norm, err);
    return GW_OK;
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_embedding_problem *embedding = &problem->embedding;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " %s from %d table%s%s", embedding->rows, embedding->width,
                   gw_dtype_name(embedding->y.dtype), embedding->lookups, embedding->lookups == 1 ? "" : "s",
                   embedding->norm.gain ? ", layer norm" : "");
    if (embedding->y_moments)
        gw_text_append(text, size, ", row moments");
}

static const gw_kernel kernels[] = {
    {"cuda", gw_needs_gpu, GW_IF_CUDA(gw_embedding_cuda), NULL, NULL},
    {"cpu_plain", gw_needs_cpu, gw_embedding_cpu_plain, NULL, gw_embedding_cpu_plain_workspace},
    {0},
};

const gw_op gw_embedding_op = {"embedding", validate, describe, kernels};
