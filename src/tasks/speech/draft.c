#include "tasks/speech/draft.h"

static int64_t frame_of(const gw_speech_vocabulary *vocabulary, const gw_reading *reading, int32_t timestamp)
{
    return reading->seek + GW_FRAMES_A_TIMESTAMP * gw_max(timestamp - vocabulary->first_timestamp, 0);
}

static void add_segment(gw_draft *draft, int64_t start, int64_t end, const int32_t *ids, size_t count)
{
    draft->segments[draft->count++] =
        (gw_draft_segment){.start = gw_seconds(start), .end = gw_seconds(end), .tokens = {ids, count}};
}

gw_status gw_draft_cut(const gw_speech_vocabulary *vocabulary, const gw_reading *reading, gw_arena *memory,
                       gw_draft *out, gw_error *err)
{
    const int32_t *ids = reading->tokens.ids, zero = vocabulary->first_timestamp;
    const size_t count = reading->tokens.count;
    const int64_t window_end = reading->seek + reading->window.range.frames;
    *out = (gw_draft){.reading = reading,
                      .segments = gw_arena_alloc(memory, count + 1, sizeof *out->segments),
                      .complete = count >= 2 && ids[count - 2] < zero && ids[count - 1] >= zero,
                      .next_seek = window_end};
    if (!out->segments)
        return GW_OUT_OF_MEMORY(err);

    size_t first = 0;
    int32_t latest = zero;
    for (size_t i = 0; i < count; i++) {
        if (ids[i] < zero)
            continue;
        latest = ids[i];
        if (i + 1 < count ? ids[i + 1] >= zero : out->complete && first > 0) {
            add_segment(out, frame_of(vocabulary, reading, ids[first]), frame_of(vocabulary, reading, latest),
                        ids + first, i + 1 - first);
            first = i + 1;
        }
    }
    if (first == 0)
        add_segment(out, reading->seek, latest > zero ? frame_of(vocabulary, reading, latest) : window_end, ids, count);
    else if (!out->complete)
        out->next_seek = frame_of(vocabulary, reading, ids[first - 1]);
    return GW_OK;
}

double gw_draft_end(const gw_draft *draft)
{
    for (size_t i = draft->count; i-- > 0;)
        if (draft->segments[i].word_count > 0)
            return draft->segments[i].words[draft->segments[i].word_count - 1].end;
    return draft->segments[draft->count - 1].end;
}

bool gw_is_among(gw_span text, const char *marks)
{
    for (gw_span rest = gw_span_of(marks ? marks : ""); !gw_starts_with(rest, text);
         rest = gw_slice(rest, 1, rest.size))
        if (rest.size == 0)
            return false;
    return true;
}

/* Whether its first words are improbable, or too short or long to have been spoken. */
static bool is_unlikely(const gw_draft_segment *segment)
{
    double score = 0;
    int counted = 0;
    for (size_t i = 0; segment && i < segment->word_count && counted < 8; i++) {
        const gw_word *word = &segment->words[i];
        const double duration = word->end - word->start;
        if (gw_is_among((gw_span){word->text, word->text_size}, "\"'“¿([{-\"'.。,，!！?？:：”)]}、"))
            continue;
        score += (word->probability < 0.15) + 15 * fmax(0.133 - duration, 0) + fmax(duration - 2, 0);
        counted++;
    }
    return segment && (score >= 3 || score + 0.01 >= counted);
}

/* NULL if none has. */
static const gw_draft_segment *first_with_words(const gw_draft *draft, const gw_draft_segment *from)
{
    for (; from < draft->segments + draft->count; from++)
        if (from->word_count > 0)
            return from;
    return NULL;
}

bool gw_draft_drop_hallucinations(gw_draft *draft, double threshold, double last_speech, int32_t window_frames,
                                  int64_t end)
{
    const int64_t seek = draft->reading->seek, audio_end = seek + draft->reading->window.range.frames;
    const double start = gw_seconds(seek), window_end = gw_seconds(seek + window_frames), near_edge = 2;
    if (!draft->complete && gw_draft_end(draft) > start && window_end - gw_draft_end(draft) <= threshold)
        draft->next_seek = audio_end;

    const gw_draft_segment *segment = first_with_words(draft, draft->segments);
    if (is_unlikely(segment) && segment->start - start > threshold) {
        draft->next_seek = gw_nearest_frame(segment->start);
        return false;
    }
    for (const gw_draft_segment *next; segment; last_speech = segment->end, segment = next) {
        next = first_with_words(draft, segment + 1);
        const double next_speech = next ? next->words[0].start : gw_seconds(audio_end);
        const bool quiet_before = segment->start - last_speech > threshold || segment->start < threshold ||
                                  segment->start - start < near_edge;
        const bool quiet_after =
            next_speech - segment->end > threshold || is_unlikely(next) || window_end - segment->end < near_edge;
        if (is_unlikely(segment) && quiet_before && quiet_after) {
            draft->ends_passage = gw_seconds(end) - segment->end < threshold;
            draft->next_seek = gw_nearest_frame(fmax(start + 1, segment->start));
            draft->count = (size_t)(segment - draft->segments);
            break;
        }
    }
    return true;
}
