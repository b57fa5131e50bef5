/* Attention in float64, beside an unfused computation that rounds to the operands' type after each step. A kernel may
 * be off by twice the unfused one's largest error. It uses none of the kernels' rules. */
#include "attention_case.h"
#include "reference.h"

#include <math.h>

/* With fewer rows than this, the unfused error may be small by luck. */
enum { ROWS_FOR_STATISTICS = 32, QUERIES_A_TASK = 32, LEAST_SAMPLED_ROWS = 64 };

typedef struct row_result {
    gw_bounded *out; /* until the bounds are set, `error` is the weighted mean of |v| */
    double unfused_error;
    gw_bounded lse, highest;
} row_result;

typedef struct reference {
    gw_trial *trial;
    const gw_attention_case *truth;
    gw_attention_problem host; /* the problem, pointing at the host's images */
    int64_t blocks;            /* of queries, in each sequence */
    row_result *rows;          /* for each row of the output */
} reference;

/* One sequence's keys and values for one head, and room for one query's scores. */
typedef struct gathered {
    int64_t sequence, head, keys;
    float *k, *v, *q, *unfused_scores, *unfused_out;
    double *scores;
} gathered;

static float element(const void *data, gw_dtype dtype, int64_t index)
{
    float value;
    gw_widen(&value, (const char *)data + index * gw_dtype_size(dtype), dtype, 1);
    return value;
}

/* What would overflow is left as it is: PyTorch would hide such a key, and we do not. */
static float rounded(float value, gw_dtype dtype)
{
    float stored;
    gw_narrow(&stored, dtype, &value, 1);
    stored = element(&stored, dtype, 0);
    return isinf(stored) ? value : stored;
}

static int64_t offset_in(gw_heads heads, int64_t batch, int64_t token, int64_t head)
{
    return batch * heads.batch_stride + token * heads.token_stride + head * heads.head_stride;
}

static void widen_head(float *to, const reference *r, gw_heads heads, int64_t offset, int64_t size)
{
    gw_widen(to, (char *)heads.data + offset * gw_dtype_size(r->host.dtype), r->host.dtype, (size_t)size);
}

static gathered gather(const reference *r, gw_arena *arena, int64_t sequence, int64_t head)
{
    const gw_attention_problem *p = &r->host;
    const int64_t keys = r->truth->keys.lengths[sequence], sizes = p->head_size + p->value_size;
    gathered g = {sequence, head, keys, .scores = gw_arena_alloc(arena, (size_t)keys + 1, sizeof(double))};
    g.k = gw_arena_alloc(arena, (size_t)((keys + 1) * (sizes + 1)), sizeof(float));
    if (!g.scores || !g.k)
        gw_give_up("out of memory");
    g.v = g.k + keys * p->head_size;
    g.q = g.v + keys * p->value_size;
    g.unfused_out = g.q + p->head_size;
    g.unfused_scores = g.unfused_out + p->value_size;
    for (int64_t key = 0, batch, token, kv_head = head * p->kv_heads / p->heads; key < keys; key++) {
        gw_locate_key(r->trial, sequence, key, &batch, &token);
        widen_head(g.k + key * p->head_size, r, p->k, offset_in(p->k, batch, token, kv_head), p->head_size);
        widen_head(g.v + key * p->value_size, r, p->v, offset_in(p->v, batch, token, kv_head), p->value_size);
    }
    return g;
}

static int64_t distance_to(const reference *r, const gathered *g, int64_t query, int64_t key)
{
    const gw_attention_problem *p = &r->host;
    int64_t position = query + p->diagonal + (p->diagonals ? p->diagonals[g->sequence] : 0);
    if (p->bottom_right)
        position += g->keys - r->truth->queries.lengths[g->sequence];
    return key - position;
}

/* Negative outside the table. */
static int64_t table_offset(const gw_score_table *table, const gathered *g, int64_t query, int64_t key)
{
    if (query >= table->queries || key >= table->keys)
        return -1;
    return g->sequence * table->batch_stride + g->head * table->head_stride + query * table->query_stride +
           key * table->key_stride;
}

/* All that is added to the capped score: -inf for a hidden key. */
static double added_to(const reference *r, const gathered *g, int64_t query, int64_t key)
{
    const gw_attention_problem *p = &r->host;
    const int64_t distance = distance_to(r, g, query, key);
    const int64_t in_bias = table_offset(&p->bias, g, query, key), in_mask = table_offset(&p->mask, g, query, key);
    if ((p->causal && distance > 0) || (p->window_ahead && distance >= p->window_ahead) ||
        (p->window_back && -distance >= p->window_back))
        return -INFINITY;
    if ((p->bias.data && in_bias < 0) || (p->mask.data && (in_mask < 0 || !((const uint8_t *)p->mask.data)[in_mask])))
        return -INFINITY;
    double added = gw_expect_bias(r->trial, p->relative, g->head, distance);
    if (p->slopes)
        added -= p->slopes[g->sequence * p->slopes_stride + g->head] * fabs((double)distance);
    return added + (p->bias.data ? element(p->bias.data, p->bias_dtype, in_bias) : 0);
}

/* Returns how far an FP32 score may be off. A 16-bit kernel's tanh may have only 11 good bits. */
static double score_key(const reference *r, const gathered *g, int64_t query, int64_t key)
{
    const gw_attention_problem *p = &r->host;
    const double added = added_to(r, g, query, key);
    const float *k = g->k + key * p->head_size;
    double score = 0, squares = 0;
    float unfused = 0;
    for (int64_t i = 0; i < p->head_size && added > -INFINITY; i++) {
        const double product = (double)g->q[i] * k[i];
        score += product;
        squares += product * product;
        unfused += (float)product;
    }
    score *= p->scale;
    unfused = rounded(rounded(unfused, p->dtype) * p->scale, p->dtype);
    double error = 32 * GW_FP32_STEP * fabsf(p->scale) * sqrt(squares);
    if (p->softcap > 0) {
        score = p->softcap * tanh(score / p->softcap);
        unfused = rounded(p->softcap * rounded(tanhf(rounded(unfused / p->softcap, p->dtype)), p->dtype), p->dtype);
        error += p->dtype == GW_F32 ? 4 * GW_FP32_STEP * p->softcap : 0x1p-10 * fabs(score);
    }
    g->scores[key] = score + added;
    g->unfused_scores[key] = added == 0 ? unfused : rounded(unfused + (float)added, p->dtype);
    return error + 8 * GW_FP32_STEP * (fabs(score) + 1);
}

static void weigh_unfused(const reference *r, const gathered *g, float sink)
{
    const gw_attention_problem *p = &r->host;
    float highest = sink, total = 0;
    for (int64_t key = 0; key < g->keys; key++)
        highest = fmaxf(highest, g->unfused_scores[key]);
    for (int64_t key = 0; key < g->keys; key++)
        total += g->unfused_scores[key] = expf(g->unfused_scores[key] - highest);
    total += expf(sink - highest);
    for (int64_t i = 0; i < p->value_size; i++)
        g->unfused_out[i] = 0;
    for (int64_t key = 0; key < g->keys; key++) {
        const float weight = rounded(g->unfused_scores[key] / total, p->dtype), *v = g->v + key * p->value_size;
        for (int64_t i = 0; i < p->value_size && weight > 0; i++)
            g->unfused_out[i] += weight * v[i];
    }
}

/* A kernel may raise the lowest floats a little, so that changing their base cannot overflow. */
static gw_bounded logit_within(double value, double error)
{
    return (gw_bounded){value, value < -1e37 ? -0.9 * value : error + 8 * GW_FP32_STEP * fabs(value)};
}

static void attend(const reference *r, const gathered *g, int64_t query, row_result *row)
{
    const gw_attention_problem *p = &r->host;
    const float sink = p->sinks ? p->sinks[g->head] : -INFINITY;
    const int64_t token = r->truth->queries.starts[g->sequence] + query;
    widen_head(g->q, r, p->q, offset_in(p->q, g->sequence, token, g->head), p->head_size);
    double highest = -INFINITY, score_error = 0, total = 0;
    for (int64_t key = 0; key < g->keys; key++) {
        score_error = fmax(score_error, score_key(r, g, query, key));
        highest = fmax(highest, g->scores[key]);
    }
    row->highest = logit_within(highest, score_error);
    row->lse = logit_within(sink, 0);
    if (highest == -INFINITY)
        return;

    highest = fmax(highest, sink);
    for (int64_t key = 0; key < g->keys; key++)
        total += g->scores[key] = exp(g->scores[key] - highest);
    total += exp(sink - highest);
    for (int64_t key = 0; key < g->keys; key++) {
        const double weight = g->scores[key] / total;
        const float *v = g->v + key * p->value_size;
        for (int64_t i = 0; i < p->value_size && weight > 0; i++) {
            row->out[i].value += weight * v[i];
            row->out[i].error += weight * fabsf(v[i]);
        }
    }
    row->lse = logit_within(highest + log(total), score_error + gw_unit_roundoff(p->dtype) + 16 * GW_FP32_STEP);
    weigh_unfused(r, g, sink);
    for (int64_t i = 0; i < p->value_size; i++)
        row->unfused_error = fmax(row->unfused_error, fabs(rounded(g->unfused_out[i], p->dtype) - row->out[i].value));
}

static int64_t output_row(const reference *r, int64_t sequence, int64_t query, int64_t head)
{
    const int64_t token = r->truth->queries.starts[sequence] + query;
    return offset_in(r->host.out, sequence, token, head) / r->trial->output->matrix.stride;
}

static void attend_block(void *context, int64_t task, int thread)
{
    (void)thread;
    const reference *r = context;
    const int64_t head = task / r->blocks % r->host.heads, sequence = task / r->blocks / r->host.heads;
    const int64_t first = task % r->blocks * QUERIES_A_TASK;
    gw_arena arena = {0};
    gathered g = {0};
    for (int64_t query = first; query < gw_min(first + QUERIES_A_TASK, r->truth->queries.lengths[sequence]); query++) {
        row_result *row = &r->rows[output_row(r, sequence, query, head)];
        if (row->out && !g.scores)
            g = gather(r, &arena, sequence, head);
        if (row->out)
            attend(r, &g, query, row);
    }
    gw_arena_release(&arena);
}

typedef void visit_fn(reference *r, int64_t sequence, int64_t query, int64_t head);

static void visit_queries(reference *r, visit_fn *visit)
{
    for (int64_t sequence = 0; sequence < r->host.sequences; sequence++)
        for (int64_t query = 0; query < r->truth->queries.lengths[sequence]; query++)
            for (int64_t head = 0; head < r->host.heads; head++)
                visit(r, sequence, query, head);
}

static void choose_row(reference *r, int64_t sequence, int64_t query, int64_t head)
{
    gw_trial *trial = r->trial;
    const int64_t row = output_row(r, sequence, query, head);
    const int64_t step = gw_min(trial->sample_step, trial->output->shape.rows / LEAST_SAMPLED_ROWS + 1);
    trial->live[row] = !(r->truth->spec.nan && sequence == 1);
    trial->expected[row] = NULL;
    if (trial->live[row] && (r->host.max_logits || gw_random_below(trial, step) == 0))
        trial->expected[row] = r->rows[row].out = gw_trial_alloc(trial, r->host.value_size, sizeof(gw_bounded));
}

static void expect_statistics(reference *r, int64_t sequence, int64_t query, int64_t head)
{
    const gw_attention_problem *p = &r->host;
    const row_result *row = &r->rows[output_row(r, sequence, query, head)];
    const int64_t token = p->padded_lse_rows ? query : r->truth->queries.starts[sequence] + query;
    if (p->lse.data && (!p->padded_lse_rows || query < p->padded_lse_rows))
        r->trial->statistics[0].expected[offset_in(p->lse, sequence, token, head)] = row->out ? row->lse : GW_ANYTHING;
    if (!p->max_logits)
        return;
    gw_bounded *highest = &r->trial->statistics[r->trial->statistic_count - 1].expected[head];
    if (row->highest.value > highest->value)
        *highest = (gw_bounded){row->highest.value, 2 * row->highest.error};
}

/* Three TF32 products lose the last two bits of an operand even where the unfused computation is exact. */
static void set_bounds(const reference *r)
{
    const gw_dtype dtype = r->host.dtype;
    const int64_t rows = r->trial->output->shape.rows;
    double unfused_error = 0;
    int64_t erring_rows = 0;
    for (int64_t row = 0; row < rows; row++) {
        unfused_error = fmax(unfused_error, r->rows[row].unfused_error);
        erring_rows += r->rows[row].unfused_error > 0;
    }
    double least = dtype == GW_F32 ? 8 * GW_FP32_STEP : 0;
    if (erring_rows < ROWS_FOR_STATISTICS)
        least = 2 * least + 2 * gw_unit_roundoff(dtype);
    for (int64_t row = 0; row < rows; row++)
        for (gw_bounded *out = r->rows[row].out; out && out < r->rows[row].out + r->host.value_size; out++)
            if (out->error > 0)
                out->error = fmax(2 * unfused_error, least * out->error + gw_underflow(dtype));
}

static gw_attention_problem on_host(const gw_trial *trial)
{
    gw_attention_problem p = trial->forms[0].attention;
    p.q.data = gw_host_address(trial, p.q.data);
    p.k.data = gw_host_address(trial, p.k.data);
    p.v.data = gw_host_address(trial, p.v.data);
    p.bias.data = gw_host_address(trial, p.bias.data);
    p.mask.data = gw_host_address(trial, p.mask.data);
    p.slopes = gw_host_address(trial, p.slopes);
    p.sinks = gw_host_address(trial, p.sinks);
    p.diagonals = gw_host_address(trial, p.diagonals);
    return p;
}

/* Until the queries are visited, every row is padding. */
static void expect_padding(const reference *r)
{
    gw_trial *trial = r->trial;
    gw_bounded *zeros = gw_trial_alloc(trial, r->host.value_size, sizeof *zeros);
    for (int64_t row = 0; row < trial->output->shape.rows; row++)
        trial->expected[row] = zeros;
    for (int i = 0; i < trial->statistic_count; i++) {
        const bool is_lse = i == 0 && r->host.lse.data;
        for (int64_t at = 0; at < trial->statistics[i].buffer->shape.width; at++)
            trial->statistics[i].expected[at] = is_lse && !r->host.clears_padding ? GW_ANYTHING : gw_exactly(-INFINITY);
    }
}

void gw_expect_attention_results(gw_trial *trial)
{
    reference r = {trial, trial->details, on_host(trial), 0, NULL};
    if (r.truth->spec.hostile)
        return;
    for (int64_t sequence = 0; sequence < r.host.sequences; sequence++)
        r.blocks = gw_max(r.blocks, gw_ceil_div(r.truth->queries.lengths[sequence], QUERIES_A_TASK));
    r.rows = gw_trial_alloc(trial, trial->output->shape.rows, sizeof *r.rows);
    expect_padding(&r);
    visit_queries(&r, choose_row);
    gw_pool_run(trial->pool, r.host.sequences * r.host.heads * r.blocks, attend_block, &r);
    visit_queries(&r, expect_statistics);
    set_bounds(&r);
}
