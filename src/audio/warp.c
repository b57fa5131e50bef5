#include "audio/warp.h"

#include "base/memory.h"

#include <math.h>

enum { REACH = 3, WIDTH = 2 * REACH + 1 }; /* of the median filter */
enum { DIAGONAL, FROM_ABOVE, FROM_LEFT };

typedef struct warp {
    int32_t rows, columns;
    float *means, *scales; /* [columns], of one head */
    float *padded;         /* [columns + 2 REACH] */
    float *matrix;         /* [rows, columns]: the heads' sum */
    float *costs;          /* [2, columns + 1] */
    uint8_t *moves;        /* [rows, columns] */
} warp;

static void softmax(float *row, int32_t count)
{
    float highest = -INFINITY, total = 0;
    for (int32_t i = 0; i < count; i++)
        highest = row[i] > highest ? row[i] : highest;
    for (int32_t i = 0; i < count; i++)
        total += row[i] = expf(row[i] - highest);
    for (int32_t i = 0; i < count; i++)
        row[i] /= total;
}

static void measure_columns(const warp *w, const float *head, int32_t tokens, int64_t stride)
{
    for (int32_t i = 0; i < w->columns; i++)
        w->means[i] = w->scales[i] = 0;
    for (int32_t token = 0; token < tokens; token++)
        for (int32_t i = 0; i < w->columns; i++)
            w->means[i] += head[token * stride + i] / (float)tokens;
    for (int32_t token = 0; token < tokens; token++)
        for (int32_t i = 0; i < w->columns; i++) {
            const float deviation = head[token * stride + i] - w->means[i];
            w->scales[i] += deviation * deviation;
        }
    for (int32_t i = 0; i < w->columns; i++)
        w->scales[i] = w->scales[i] > 0 ? sqrtf((float)tokens) / sqrtf(w->scales[i]) : 0;
}

/* Each pass carries the largest that is left to the end. There is no branch, so neighbouring calls share vectors. */
static inline float median(const float *values)
{
    float sorted[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        sorted[i] = values[i];
    for (int last = WIDTH - 1; last >= REACH; last--)
        for (int i = 0; i < last; i++) {
            const float a = sorted[i], b = sorted[i + 1];
            sorted[i] = a < b ? a : b;
            sorted[i + 1] = a > b ? a : b;
        }
    return sorted[REACH];
}

static void add_filtered(const warp *w, const float *weights, float *restrict sums)
{
    const int32_t columns = w->columns;
    float *row = w->padded + REACH;
    for (int32_t i = 0; i < columns; i++)
        row[i] = (weights[i] - w->means[i]) * w->scales[i];
    if (columns <= REACH) {
        for (int32_t i = 0; i < columns; i++)
            sums[i] += row[i];
        return;
    }
    for (int32_t i = 1; i <= REACH; i++) {
        row[-i] = row[i];
        row[columns - 1 + i] = row[columns - 1 - i];
    }
    for (int32_t i = 0; i < columns; i++)
        sums[i] += median(row + i - REACH);
}

static void find_cheapest_moves(const warp *w)
{
    float *above = w->costs, *here = above + w->columns + 1;
    for (int32_t i = 0; i <= w->columns; i++)
        above[i] = i == 0 ? 0 : INFINITY;
    for (int64_t row = 0; row < w->rows; row++) {
        here[0] = INFINITY;
        for (int32_t i = 0; i < w->columns; i++) {
            const float costs[] = {[DIAGONAL] = above[i], [FROM_ABOVE] = above[i + 1], [FROM_LEFT] = here[i]};
            uint8_t move = costs[DIAGONAL] <= costs[FROM_ABOVE] ? DIAGONAL : FROM_ABOVE;
            move = costs[move] < costs[FROM_LEFT] ? move : FROM_LEFT;
            w->moves[row * w->columns + i] = move;
            here[i + 1] = costs[move] - w->matrix[row * w->columns + i];
        }
        float *done = above;
        above = here;
        here = done;
    }
}

static void trace_back(const warp *w, int32_t *starts)
{
    for (int64_t row = w->rows - 1, column = w->columns - 1; row >= 0;) {
        const uint8_t move = column == 0 ? FROM_ABOVE : w->moves[row * w->columns + column];
        starts[row] = row == 0 ? 0 : (int32_t)column;
        row -= move != FROM_LEFT;
        column -= move != FROM_ABOVE;
    }
}

gw_status gw_warp_tokens(const gw_attention_scores *attention, int32_t first, int32_t count, int32_t *starts,
                         gw_error *err)
{
    const size_t columns = (size_t)attention->positions, cells = (size_t)count * columns;
    const int64_t stride = attention->stride;
    gw_arena memory = {0};
    const warp w = {.rows = count,
                    .columns = attention->positions,
                    .means = gw_arena_alloc(&memory, columns, sizeof(float)),
                    .scales = gw_arena_alloc(&memory, columns, sizeof(float)),
                    .padded = gw_arena_alloc(&memory, columns + WIDTH, sizeof(float)),
                    .matrix = gw_arena_alloc(&memory, cells, sizeof(float)),
                    .costs = gw_arena_alloc(&memory, 2 * (columns + 1), sizeof(float)),
                    .moves = gw_arena_alloc(&memory, cells, 1)};
    if (!w.means || !w.scales || !w.padded || !w.matrix || !w.costs || !w.moves) {
        gw_arena_release(&memory);
        return GW_OUT_OF_MEMORY(err);
    }
    for (int64_t i = 0; i < attention->heads; i++) {
        float *head = attention->scores + i * attention->tokens * stride;
        for (int32_t token = 0; token < attention->tokens; token++)
            softmax(head + token * stride, w.columns);
        measure_columns(&w, head, attention->tokens, stride);
        for (int64_t row = 0; row < count; row++)
            add_filtered(&w, head + (first + row) * stride, w.matrix + row * w.columns);
    }
    find_cheapest_moves(&w);
    trace_back(&w, starts);
    gw_arena_release(&memory);
    return GW_OK;
}
