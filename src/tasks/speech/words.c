/* A window's words and their times, with OpenAI's corrections for the pauses that the alignment counts into a word. */
#include "audio/warp.h"
#include "tasks/speech/draft.h"

#include <stdlib.h>

static const char sentence_ends[] = ".。!！?？";
static const double longest_typical_word = 0.7;

/* A range of the window's text, and of its text tokens. */
typedef struct word {
    gw_span text;
    size_t tokens;
    double start, end, probability;
} word;

typedef struct alignment {
    const gw_transcriber *transcriber;
    const gw_reading *reading;
    gw_arena *memory;
    gw_id_list tokens;          /* the text's */
    const float *probabilities; /* [tokens.count] */
    int32_t *starts;            /* [tokens.count + 1], in timestamps from the window's start */
    word *words;
    size_t count;
    double typical; /* a word's duration */
} alignment;

static gw_status align(alignment *a, const gw_draft *draft, int32_t place, gw_error *err)
{
    const gw_transcriber *t = a->transcriber;
    const gw_speech_vocabulary *vocabulary = &t->vocabulary;
    const size_t room = GW_MAX_OPENING + a->reading->tokens.count + 1;
    int32_t *ids = gw_arena_alloc(a->memory, room, sizeof *ids);
    float *probabilities = gw_arena_alloc(a->memory, room, sizeof *probabilities);
    a->starts = gw_arena_alloc(a->memory, room, sizeof *a->starts);
    if (!ids || !probabilities || !a->starts)
        return GW_OUT_OF_MEMORY(err);
    const int32_t opening = gw_write_opening(vocabulary, a->reading->guess.language, t->translates, false, ids);
    int32_t count = opening;
    for (const gw_draft_segment *segment = draft->segments; segment < draft->segments + draft->count; segment++)
        for (size_t i = 0; i < segment->tokens.count; i++)
            if (segment->tokens.ids[i] < vocabulary->end_of_text)
                ids[count++] = segment->tokens.ids[i];
    a->tokens = (gw_id_list){ids + opening, (size_t)(count - opening)};
    a->probabilities = probabilities + opening - 1;
    if (a->tokens.count == 0)
        return GW_OK;
    ids[count++] = vocabulary->end_of_text;

    gw_attention_scores attention = {.heads = t->session->model->architecture.speech.alignment_head_count,
                                     .tokens = count,
                                     .stride = t->window_frames / GW_FRAMES_A_TIMESTAMP,
                                     .positions =
                                         (int32_t)gw_max(a->reading->window.range.frames / GW_FRAMES_A_TIMESTAMP, 1)};
    attention.scores = gw_alloc((size_t)attention.heads * (size_t)count, (size_t)attention.stride * sizeof(float));
    if (!attention.scores)
        return GW_OUT_OF_MEMORY(err);
    const gw_window_alignment job = {
        place, {ids, (size_t)count}, vocabulary->end_of_text, probabilities, attention.scores};
    gw_status status = gw_windows_align(t->session, &job, err);
    /* A token is heard in the row that predicts it. */
    if (status == GW_OK)
        status = gw_warp_tokens(&attention, opening - 1, count - opening, a->starts, err);
    gw_free(attention.scores);
    return status;
}

/* The fewest tokens from `first` on that end between two characters. `rest` is the text from there on. */
static gw_status next_piece(const alignment *a, size_t first, gw_span rest, word *out, gw_error *err)
{
    for (size_t count = 1; first + count < a->tokens.count; count++) {
        gw_span text;
        GW_TRY(gw_speech_decode(&a->transcriber->vocabulary, (gw_id_list){a->tokens.ids + first, count}, INT32_MAX,
                                a->memory, &text, err));
        if (gw_starts_with(rest, text)) {
            *out = (word){.text = {rest.data, text.size}, .tokens = count};
            return GW_OK;
        }
    }
    *out = (word){.text = rest, .tokens = a->tokens.count - first};
    return GW_OK;
}

static void join(word *into, word *other)
{
    if (into->text.size == 0 || (other->text.size > 0 && other->text.data < into->text.data))
        into->text.data = other->text.data;
    into->text.size += other->text.size;
    into->tokens += other->tokens;
    other->text.size = other->tokens = 0;
}

static bool starts_with_space(gw_span text)
{
    return gw_starts_with(text, gw_span_of(" "));
}

static bool is_written_without_spaces(const char *code)
{
    static const char *const codes[] = {"zh", "ja", "th", "lo", "my", "yue"};
    for (size_t i = 0; i < GW_COUNT(codes); i++)
        if (strcmp(code, codes[i]) == 0)
            return true;
    return false;
}

static gw_status split_words(alignment *a, gw_error *err)
{
    const gw_speech_vocabulary *vocabulary = &a->transcriber->vocabulary;
    const bool unspaced = is_written_without_spaces(vocabulary->language_codes[a->reading->guess.language]);
    gw_span rest;
    GW_TRY(gw_speech_decode(vocabulary, a->tokens, INT32_MAX, a->memory, &rest, err));
    a->words = gw_arena_alloc(a->memory, a->tokens.count, sizeof *a->words);
    if (!a->words)
        return GW_OUT_OF_MEMORY(err);
    for (size_t first = 0; first < a->tokens.count;) {
        word piece;
        GW_TRY(next_piece(a, first, rest, &piece, err));
        first += piece.tokens;
        rest = gw_slice(rest, piece.text.size, rest.size);
        if (a->count == 0 || unspaced || starts_with_space(piece.text) ||
            gw_is_among(gw_trim_spaces(piece.text), "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"))
            a->words[a->count++] = piece;
        else
            join(&a->words[a->count - 1], &piece);
    }
    return GW_OK;
}

static int ascending(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Times are from the window's start. */
static gw_status time_words(alignment *a, gw_error *err)
{
    double *durations = gw_arena_alloc(a->memory, a->count, sizeof *durations);
    if (!durations)
        return GW_OUT_OF_MEMORY(err);
    size_t token = 0, lasting = 0;
    for (word *w = a->words; w < a->words + a->count; w++) {
        w->start = gw_seconds(GW_FRAMES_A_TIMESTAMP * (int64_t)a->starts[token]);
        for (size_t i = 0; i < w->tokens; i++)
            w->probability += a->probabilities[token++] / (double)w->tokens;
        w->end = gw_seconds(GW_FRAMES_A_TIMESTAMP * (int64_t)a->starts[token]);
        if (w->end > w->start)
            durations[lasting++] = w->end - w->start;
    }
    qsort(durations, lasting, sizeof *durations, ascending);
    if (lasting > 0)
        a->typical = fmin((durations[(lasting - 1) / 2] + durations[lasting / 2]) / 2, longest_typical_word);
    return GW_OK;
}

static void shorten_at_sentence_ends(const alignment *a)
{
    const double longest = 2 * a->typical;
    for (word *w = a->words + 1; w < a->words + a->count; w++) {
        if (w->end - w->start <= longest)
            continue;
        if (gw_is_among(w->text, sentence_ends))
            w->end = w->start + longest;
        else if (gw_is_among(w[-1].text, sentence_ends))
            w->start = w->end - longest;
    }
}

/* A mark gives its text to its word, which keeps its own times. */
static void attach_punctuation(const alignment *a)
{
    const gw_transcribe_options *options = &a->transcriber->options;
    word *host = a->words + a->count - 1;
    for (size_t i = a->count - 1; i-- > 0;) {
        word *w = &a->words[i];
        if (starts_with_space(w->text) && gw_is_among(gw_trim_spaces(w->text), options->prepend_punctuations))
            join(host, w);
        else
            host = w;
    }
    host = a->words;
    for (word *w = host + 1; w < a->words + a->count; w++) {
        const bool ends_in_space = host->text.size > 0 && host->text.data[host->text.size - 1] == ' ';
        if (!ends_in_space && gw_is_among(w->text, options->append_punctuations))
            join(host, w);
        else
            host = w;
    }
}

/* Gives the segment the words from *next on that begin in it. */
static gw_status take_words(const alignment *a, size_t *next, gw_draft_segment *segment, gw_error *err)
{
    int64_t tokens = 0;
    for (size_t i = 0; i < segment->tokens.count; i++)
        tokens += segment->tokens.ids[i] < a->transcriber->vocabulary.end_of_text;
    segment->words = gw_arena_alloc(a->memory, (size_t)tokens + 1, sizeof *segment->words);
    if (!segment->words)
        return GW_OUT_OF_MEMORY(err);
    for (; *next < a->count && tokens > 0; ++*next) {
        const word *w = &a->words[*next];
        tokens -= (int64_t)w->tokens;
        if (w->text.size > 0)
            segment->words[segment->word_count++] =
                (gw_word){.text = w->text.data,
                          .text_size = w->text.size,
                          .start = gw_seconds(a->reading->seek + gw_nearest_frame(w->start)),
                          .end = gw_seconds(a->reading->seek + gw_nearest_frame(w->end)),
                          .probability = w->probability};
    }
    return GW_OK;
}

static void shorten_after_pause(gw_draft_segment *segment, double typical, double last_speech)
{
    gw_word *first = segment->words, *second = segment->word_count > 1 ? first + 1 : NULL;
    const double longest = 2 * typical;
    if (first->end - last_speech <= 4 * typical ||
        (first->end - first->start <= longest && !(second && second->end - first->start > 2 * longest)))
        return;
    if (second && second->end - second->start > longest)
        first->end = second->start = fmax(second->end / 2, second->end - longest);
    first->start = fmax(0, first->end - longest);
}

/* A segment takes its words' times, except where a word reaches far beyond it. */
static void agree_on_ends(gw_draft_segment *segment, double typical)
{
    const double far = 0.5;
    gw_word *first = segment->words, *last = first + segment->word_count - 1;
    if (segment->start < first->end && segment->start - far > first->start)
        first->start = fmax(0, fmin(first->end - typical, segment->start));
    else
        segment->start = first->start;
    if (segment->end > last->start && segment->end + far < last->end)
        last->end = fmax(last->start + typical, segment->end);
    else
        segment->end = last->end;
}

gw_status gw_draft_add_words(const gw_transcriber *transcriber, int32_t place, double last_speech, gw_arena *memory,
                             gw_draft *draft, gw_error *err)
{
    alignment a = {.transcriber = transcriber, .reading = draft->reading, .memory = memory};
    GW_TRY(align(&a, draft, place, err));
    if (a.tokens.count > 0) {
        GW_TRY(split_words(&a, err));
        GW_TRY(time_words(&a, err));
        shorten_at_sentence_ends(&a);
        attach_punctuation(&a);
    }
    size_t next = 0;
    for (gw_draft_segment *segment = draft->segments; segment < draft->segments + draft->count; segment++) {
        GW_TRY(take_words(&a, &next, segment, err));
        if (segment->word_count == 0)
            continue;
        shorten_after_pause(segment, a.typical, last_speech);
        agree_on_ends(segment, a.typical);
        last_speech = segment->end;
    }
    if (!draft->complete && gw_draft_end(draft) > gw_seconds(draft->reading->seek))
        draft->next_seek = gw_nearest_frame(gw_draft_end(draft));
    return GW_OK;
}
