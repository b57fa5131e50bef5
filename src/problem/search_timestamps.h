/* The timestamp rules of OpenAI's Whisper, for both kinds of processor.
 *
 * Timestamps are the last ids of the vocabulary, and every other token counts as text. A row's clock holds all that the
 * rules need of its history: the latest timestamp's offset, times GW_PHASES, and its phase. It starts at 0. */
#pragma once

#include "problem/search.h"

#include <math.h>

enum { GW_PHASE_START, GW_PHASE_OPENED, GW_PHASE_TEXT, GW_PHASE_CLOSED, GW_PHASES };

GW_INLINE int32_t gw_clock_after(const gw_search_options *options, int32_t clock, int32_t token)
{
    if (token < options->first_timestamp)
        return clock - clock % GW_PHASES + GW_PHASE_TEXT;
    return (token - options->first_timestamp) * GW_PHASES +
           (clock % GW_PHASES == GW_PHASE_TEXT ? GW_PHASE_CLOSED : GW_PHASE_OPENED);
}

typedef struct gw_token_range {
    int32_t first, end;
} gw_token_range;

typedef struct gw_allowed_tokens {
    gw_token_range text, timestamps;
} gw_allowed_tokens;

GW_INLINE gw_allowed_tokens gw_clock_allows(const gw_search_options *options, int32_t clock, int32_t vocabulary)
{
    const int32_t zero = options->first_timestamp, latest = zero + clock / GW_PHASES, phase = clock % GW_PHASES;
    gw_allowed_tokens allowed = {{0, zero}, {vocabulary, vocabulary}};
    if (zero == vocabulary)
        return allowed;
    if (phase == GW_PHASE_START) {
        allowed.text.first = allowed.timestamps.first = zero;
        allowed.timestamps.end = zero + options->opening_timestamps;
    } else if (phase == GW_PHASE_TEXT) {
        allowed.timestamps.first = latest + 1;
    } else if (phase == GW_PHASE_CLOSED) {
        allowed.text.first = options->eos[0];
        allowed.timestamps.first = latest;
    }
    return allowed;
}

typedef struct gw_row_total {
    float log_total; /* of the exponentials of the tokens that remain; 0 if none does */
    bool only_timestamps;
} gw_row_total;

/* If the timestamps together are likelier than any other token, they alone remain. The arguments are of the logits that
 * are not banned; a log_total of none is -inf. */
GW_INLINE gw_row_total gw_weigh_timestamps(float text_highest, float text_log_total, float timestamp_log_total)
{
    const float higher = fmaxf(text_log_total, timestamp_log_total);
    gw_row_total total = {0.0f, false};
    if (text_log_total == -INFINITY && timestamp_log_total == -INFINITY)
        return total;
    total.log_total = higher + logf(expf(text_log_total - higher) + expf(timestamp_log_total - higher));
    total.only_timestamps = isfinite(total.log_total) && timestamp_log_total > text_highest;
    if (total.only_timestamps)
        total.log_total = timestamp_log_total;
    return total;
}
