#include "plan/bucket.h"

#include "ops/gemm_key.h"

#include <inttypes.h>
#include <string.h>

static int64_t sequence_capacity(int64_t sequences)
{
    int64_t room = 1;
    while (room < sequences)
        room *= 2;
    return room;
}

bool gw_same_bucket(gw_bucket a, gw_bucket b)
{
    return a.tokens == b.tokens && a.sequences == b.sequences && a.output == b.output &&
           a.decoder_tokens == b.decoder_tokens && a.steps == b.steps && a.search.beams == b.search.beams &&
           a.search.length == b.search.length && a.search.sampling == b.search.sampling;
}

gw_status gw_bucket_for(gw_output output, int64_t sequences, int64_t tokens, gw_bucket *out, gw_error *err)
{
    if (sequences < 1 || tokens < sequences || tokens > GW_MAX_BATCH_TOKENS)
        return GW_FAIL(err, GW_INVALID,
                       "a batch of %" PRId64 " sequences and %" PRId64
                       " tokens: it needs a sequence, a token for each, and at most %d tokens",
                       sequences, tokens, GW_MAX_BATCH_TOKENS);
    const int64_t token_room = gw_row_capacity(tokens);
    *out = (gw_bucket){.output = output,
                       .sequences = (int32_t)gw_min(sequence_capacity(sequences), token_room),
                       .tokens = (int32_t)token_room};
    return GW_OK;
}

gw_status gw_decoder_bucket_for(int64_t sequences, int64_t tokens, int64_t decoder_tokens, gw_bucket *out,
                                gw_error *err)
{
    GW_TRY(gw_bucket_for(GW_NEXT_TOKEN_LOGITS, sequences, gw_max(sequences, gw_max(tokens, decoder_tokens)), out, err));
    out->tokens = (int32_t)gw_row_capacity(tokens);
    out->decoder_tokens = (int32_t)gw_row_capacity(decoder_tokens);
    return GW_OK;
}

void gw_bucket_add_search(gw_bucket *bucket, gw_search_shape least, int32_t steps)
{
    enum { LENGTH_STEP = 64 };
    bucket->search = least;
    bucket->search.inputs = bucket->sequences;
    bucket->search.length = (int32_t)gw_round_up(gw_row_capacity(least.length), LENGTH_STEP);
    bucket->steps = (int32_t)gw_row_capacity(steps);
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
    block[GW_WORD_BEAMS] = batch->sequences * bucket.search.beams;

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
