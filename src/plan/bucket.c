#include "plan/bucket.h"

#include <inttypes.h>
#include <string.h>

/* Fine enough that kernels, which skip dead tiles, are chosen for nearly the right size. */
static int64_t token_capacity(int64_t tokens)
{
    static const struct {
        int64_t limit, step;
    } ranges[] = {{16, 8}, {64, 16}, {256, 32}, {4096, 64}};
    enum { STEPS_AN_OCTAVE = 16 };

    for (size_t i = 0; i < GW_COUNT(ranges); i++)
        if (tokens <= ranges[i].limit)
            return gw_round_up(tokens, ranges[i].step);
    int64_t octave = 4096;
    while (2 * octave < tokens)
        octave *= 2;
    return gw_round_up(tokens, octave / STEPS_AN_OCTAVE);
}

gw_status gw_bucket_for(gw_output output, int64_t sequences, int64_t tokens, gw_bucket *out, gw_error *err)
{
    if (sequences < 1 || tokens < sequences || tokens > GW_MAX_BATCH_TOKENS)
        return GW_FAIL(err, GW_INVALID,
                       "a batch of %" PRId64 " sequences and %" PRId64
                       " tokens: it needs a sequence, a token for each, and at most %d tokens",
                       sequences, tokens, GW_MAX_BATCH_TOKENS);
    int64_t token_room = token_capacity(tokens), sequence_room = 1;
    while (sequence_room < sequences)
        sequence_room *= 2;
    *out = (gw_bucket){output, (int32_t)gw_min(sequence_room, token_room), (int32_t)token_room};
    return GW_OK;
}

gw_input_layout gw_input_layout_for(gw_bucket bucket, const bool used[GW_INDICES])
{
    gw_input_layout layout = {.words = GW_WORD_OFFSETS + gw_round_up(bucket.sequences + 1, 4)};
    for (int index = 0; index < GW_INDICES; index++) {
        if (used[index]) {
            layout.indices[index] = layout.words;
            layout.words += bucket.tokens;
        }
    }
    return layout;
}

void gw_input_write(int32_t *block, const gw_input_layout *layout, gw_bucket bucket, const gw_batch *batch)
{
    const int32_t tokens = batch->offsets[batch->sequences];
    block[GW_WORD_TOKENS] = tokens;
    block[GW_WORD_SEQUENCES] = batch->sequences;
    block[GW_WORD_PROMPT_TOKENS] = batch->prompt_tokens;

    int32_t *offsets = block + GW_WORD_OFFSETS;
    memcpy(offsets, batch->offsets, (size_t)batch->sequences * sizeof *offsets);
    for (int32_t sequence = batch->sequences; sequence <= bucket.sequences; sequence++)
        offsets[sequence] = tokens;

    for (int index = 0; index < GW_INDICES; index++) {
        if (!layout->indices[index])
            continue;
        int32_t *indices = block + layout->indices[index];
        int32_t given = batch->indices[index] ? tokens : 0;
        if (given)
            memcpy(indices, batch->indices[index], (size_t)given * sizeof *indices);
        memset(indices + given, 0, (size_t)(bucket.tokens - given) * sizeof *indices);
    }
}
