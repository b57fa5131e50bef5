#include "cpu/kernels.h"
#include "cpu/plain/rows.h"
#include "cpu/tasks.h"

/* One head of one sequence, as a matrix with a row for each token. */
static gw_matrix head_of(gw_heads heads, gw_dtype dtype, int64_t first_token, int64_t head)
{
    gw_matrix all = {heads.data, heads.token_stride, dtype};
    return (gw_matrix){gw_matrix_at(all, first_token, head * heads.head_stride), heads.token_stride, dtype};
}

static void attend_head(const gw_call *call, int64_t item, float *scratch)
{
    const gw_attention_problem *attention = &call->problem.attention;
    int64_t sequence = item / attention->heads, head = item % attention->heads, size = attention->head_size;
    int64_t first = attention->offsets[sequence], length = attention->offsets[sequence + 1] - first;
    gw_matrix q = head_of(attention->q, attention->dtype, first, head);
    gw_matrix k = head_of(attention->k, attention->dtype, first, head);
    gw_matrix v = head_of(attention->v, attention->dtype, first, head);
    gw_matrix out = head_of(attention->out, attention->dtype, first, head);
    float *query = scratch, *row = query + size, *result = row + size, *scores = result + size;

    for (int64_t i = 0; i < length; i++) {
        int64_t keys = attention->causal ? i + 1 : length;
        gw_row_load(query, q, i, 0, size);
        for (int64_t j = 0; j < keys; j++) {
            gw_row_load(row, k, j, 0, size);
            scores[j] = attention->scale * gw_row_dot(query, row, size);
            if (attention->bias.values)
                scores[j] += gw_relative_bias_at(attention->bias, head, j - i);
        }
        gw_row_softmax(scores, keys);
        gw_row_fill(result, 0, size);
        for (int64_t j = 0; j < keys; j++) {
            gw_row_load(row, v, j, 0, size);
            gw_row_add(result, scores[j], row, size);
        }
        gw_row_store(out, i, 0, result, size);
    }
}

static int64_t scratch_floats(const gw_attention_problem *attention)
{
    return 3 * (int64_t)attention->head_size + attention->tokens;
}

size_t gw_attention_cpu_plain_workspace(const gw_device *device, const gw_problem *problem)
{
    return gw_scratch_bytes(device, scratch_floats(&problem->attention));
}

gw_status gw_attention_cpu_plain(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    (void)err;
    const gw_attention_problem *attention = &call->problem.attention;
    int64_t heads = attention->sequences * attention->heads, elements = attention->tokens * attention->head_size;
    gw_run_items(stream, call, (gw_items){attend_head, heads, elements, scratch_floats(attention)});
    return GW_OK;
}
