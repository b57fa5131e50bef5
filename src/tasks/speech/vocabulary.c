#include "tasks/speech/vocabulary.h"

#include "tasks/speech/languages.h"
#include "text/unicode.h"

#include <stdio.h>
#include <strings.h>

/* Python's, which has four separators that Unicode's White_Space lacks. */
static bool is_space(int32_t c)
{
    return gw_is_space(c) || (c >= 0x1C && c <= 0x1F);
}

gw_span gw_trim_spaces(gw_span text)
{
    size_t start = 0, end = text.size;
    for (size_t at = start; start < end && is_space(gw_next_char(text, &at));)
        start = at;
    for (size_t at = end; start < end && is_space(gw_previous_char(text, &at));)
        end = at;
    return gw_slice(text, start, end);
}

gw_status gw_speech_encode(const gw_speech_vocabulary *vocabulary, gw_span text, gw_arena *memory, gw_id_list *out,
                           gw_error *err)
{
    const gw_encode_desc desc = {.size = sizeof desc, .text = text.data, .text_size = text.size};
    gw_tokens *tokens;
    GW_TRY(gw_tokens_create(&tokens, err));
    gw_status status = gw_tokenizer_encode(vocabulary->tokenizer, &desc, tokens, err);
    const size_t count = status == GW_OK ? gw_tokens_count(tokens) : 0;
    int32_t *ids = gw_arena_alloc(memory, count + 1, sizeof *ids);
    if (ids && count > 0)
        memcpy(ids, gw_tokens_ids(tokens), count * sizeof *ids);
    gw_tokens_destroy(tokens);
    *out = (gw_id_list){ids, count};
    return ids ? status : GW_OUT_OF_MEMORY(err);
}

gw_status gw_speech_decode(const gw_speech_vocabulary *vocabulary, gw_id_list tokens, int32_t limit, gw_arena *memory,
                           gw_span *out, gw_error *err)
{
    int32_t *ids = gw_arena_alloc(memory, tokens.count + 1, sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    size_t count = 0;
    for (size_t i = 0; i < tokens.count; i++)
        if (tokens.ids[i] < limit)
            ids[count++] = tokens.ids[i];
    char *text;
    GW_TRY(gw_tokenizer_decode(vocabulary->tokenizer, ids, count, 0, &text, &out->size, err));
    out->data = gw_arena_copy(memory, text, out->size);
    gw_text_free(text);
    return out->data ? GW_OK : GW_OUT_OF_MEMORY(err);
}

static gw_status find_markers(const gw_model *model, gw_arena *memory, gw_speech_vocabulary *out, gw_error *err)
{
    const struct {
        int32_t *id;
        const char *name, *older_name;
    } markers[] = {{&out->end_of_text, "<|endoftext|>", NULL},
                   {&out->start, "<|startoftranscript|>", NULL},
                   {&out->translate, "<|translate|>", NULL},
                   {&out->transcribe, "<|transcribe|>", NULL},
                   {&out->start_of_lm, "<|startoflm|>", NULL},
                   {&out->start_of_previous, "<|startofprev|>", NULL},
                   {&out->no_speech, "<|nospeech|>", "<|nocaptions|>"},
                   {&out->no_timestamps, "<|notimestamps|>", NULL}};
    for (size_t i = 0; i < GW_COUNT(markers); i++) {
        gw_id_list found;
        GW_TRY(gw_speech_encode(out, gw_span_of(markers[i].name), memory, &found, err));
        if (found.count != 1 && markers[i].older_name)
            GW_TRY(gw_speech_encode(out, gw_span_of(markers[i].older_name), memory, &found, err));
        if (found.count != 1 || found.ids[0] >= model->architecture.vocabulary_size)
            return GW_FAIL(err, GW_BAD_FILE, "%s: the tokenizer has no %s among the model's %d tokens", model->dir,
                           markers[i].name, model->architecture.vocabulary_size);
        if (i > 0 && found.ids[0] <= *markers[i - 1].id)
            return GW_FAIL(err, GW_BAD_FILE, "%s: the tokenizer has %s before %s, and Whisper's has it after",
                           model->dir, markers[i].name, markers[i - 1].name);
        *markers[i].id = found.ids[0];
    }
    return GW_OK;
}

static gw_status read_languages(gw_arena *memory, gw_speech_vocabulary *out, gw_error *err)
{
    const char **codes = gw_arena_alloc(memory, (size_t)out->language_count, sizeof *codes);
    if (!codes)
        return GW_OUT_OF_MEMORY(err);
    out->language_codes = codes;
    codes[0] = "en";
    for (int32_t i = 0; out->multilingual && i < out->language_count; i++) {
        const int32_t token = out->first_language + i;
        gw_span text;
        GW_TRY(gw_speech_decode(out, (gw_id_list){&token, 1}, INT32_MAX, memory, &text, err));
        const char *code = text.data + strspn(text.data, "<|");
        codes[i] = gw_arena_copy(memory, code, strcspn(code, "|"));
        if (!codes[i])
            return GW_OUT_OF_MEMORY(err);
    }
    return GW_OK;
}

gw_status gw_speech_vocabulary_read(const gw_model *model, gw_arena *memory, gw_speech_vocabulary *out, gw_error *err)
{
    if (!model->tokenizer)
        return GW_FAIL(err, GW_BAD_FILE, "%s has no tokenizer files, and transcription needs them", model->dir);
    *out = (gw_speech_vocabulary){.tokenizer = model->tokenizer};
    GW_TRY(find_markers(model, memory, out, err));
    out->first_timestamp = out->no_timestamps + 1;
    out->first_language = out->start + 1;
    out->multilingual = !model->architecture.speech.english_only && out->translate > out->first_language;
    out->language_count = out->multilingual ? out->translate - out->first_language : 1;
    return read_languages(memory, out, err);
}

gw_status gw_non_speech_tokens(const gw_speech_vocabulary *vocabulary, gw_arena *memory, gw_id_list *out, gw_error *err)
{
    /* A symbol counts where it is one token, with or without a space before it. Of an opening, the first token does. */
    static const char symbols[] =
        " \" # ( ) * + / : ; < = > @ [ \\ ] ^ _ ` { | } ~ 「 」 『 』 << >> <<< >>> -- --- -( -["
        " (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪";
    static const char *const openings[] = {" -", " '", "♩", " ♩", "♪", " ♪", "♫", " ♫",
                                           "♬",  " ♬", "♭", " ♭", "♮", " ♮", "♯", " ♯"};
    int32_t *ids = gw_arena_alloc(memory, sizeof symbols + GW_COUNT(openings), sizeof *ids);
    if (!ids)
        return GW_OUT_OF_MEMORY(err);
    *out = (gw_id_list){ids, 0};
    gw_id_list found;
    for (const char *space = symbols, *end; *space; space = end) {
        end = space + 1 + strcspn(space + 1, " ");
        for (const char *start = space; start <= space + 1; start++) {
            GW_TRY(gw_speech_encode(vocabulary, (gw_span){start, (size_t)(end - start)}, memory, &found, err));
            if (found.count == 1)
                ids[out->count++] = found.ids[0];
        }
    }
    for (size_t i = 0; i < GW_COUNT(openings); i++) {
        GW_TRY(gw_speech_encode(vocabulary, gw_span_of(openings[i]), memory, &found, err));
        if (found.count > 0)
            ids[out->count++] = found.ids[0];
    }
    return GW_OK;
}

gw_status gw_find_language(const gw_speech_vocabulary *vocabulary, const char *name, int32_t *out, gw_error *err)
{
    const char *code = gw_language_code(name);
    for (*out = 0; *out < vocabulary->language_count; ++*out)
        if (strcasecmp(code, vocabulary->language_codes[*out]) == 0)
            return GW_OK;
    if (!vocabulary->multilingual)
        return GW_FAIL(err, GW_INVALID, "language is \"%s\", but the model knows only English", name);
    return GW_FAIL(err, GW_INVALID,
                   "language is \"%s\", which is none of the model's %d; give a code or an English name, such as de "
                   "or German",
                   name, vocabulary->language_count);
}

int32_t gw_write_opening(const gw_speech_vocabulary *vocabulary, int32_t language, bool translates, bool timestamps,
                         int32_t *out)
{
    int32_t count = 0;
    out[count++] = vocabulary->start;
    if (vocabulary->multilingual) {
        out[count++] = vocabulary->first_language + language;
        out[count++] = translates ? vocabulary->translate : vocabulary->transcribe;
    }
    if (!timestamps)
        out[count++] = vocabulary->no_timestamps;
    return count;
}
