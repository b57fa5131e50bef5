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
           a.search.length == b.search.length && a.search.sampling == b.search.sampling && a.encodes == b.encodes &&
           a.first_place == b.first_place && a.chosen_rows == b.chosen_rows && a.weighs == b.weighs &&
           a.keeps_queries == b.keeps_queries;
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

gw_bucket gw_encoder_bucket_for(int32_t first_place, int32_t windows, int32_t tokens_each)
{
    return (gw_bucket){.output = GW_HIDDEN_STATES,
                       .sequences = windows,
                       .tokens = windows * tokens_each,
                       .encodes = true,
                       .first_place = first_place};
}

void gw_bucket_add_readout(gw_bucket *bucket, const gw_readout *readout)
{
    bucket->chosen_rows = (int32_t)gw_row_capacity(gw_max(readout->count, bucket->sequences));
    bucket->weighs = readout->targets != NULL;
    bucket->keeps_queries = readout->keeps_queries;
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

gw_readout_layout gw_readout_layout_for(gw_bucket bucket)
{
    if (!bucket.chosen_rows)
        return (gw_readout_layout){0};
    gw_readout_layout layout = {.places = 4};
    layout.starts = layout.places + gw_round_up(bucket.sequences, 4);
    layout.rows = layout.starts + gw_round_up(bucket.sequences + 1, 4);
    layout.targets = layout.rows + bucket.chosen_rows;
    layout.words = layout.targets + bucket.chosen_rows;
    return layout;
}

/* What the batch leaves unused names the first place and the first row, so no kernel needs to skip it. */
void gw_readout_write(int32_t *block, gw_bucket bucket, const gw_batch *batch, int32_t window_tokens)
{
    const gw_readout *readout = batch->readout;
    const gw_readout_layout layout = gw_readout_layout_for(bucket);
    memset(block, 0, (size_t)layout.words * sizeof *block);
    block[0] = readout->vocabulary;
    for (int32_t sequence = 0; sequence < batch->sequences; sequence++) {
        block[layout.places + sequence] = readout->places[sequence];
        block[layout.starts + sequence] = readout->places[sequence] * window_tokens;
    }
    memcpy(block + layout.rows, readout->rows, (size_t)readout->count * sizeof *block);
    if (readout->targets)
        memcpy(block + layout.targets, readout->targets, (size_t)readout->count * sizeof *block);
}
