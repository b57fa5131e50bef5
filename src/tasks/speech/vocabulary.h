/* Whisper's tokens. Text comes first, then EOT, the other markers and the languages, and last the timestamps. */
#pragma once

#include "tasks/session.h"
#include "text/bytes.h"

enum { GW_NO_LANGUAGE = -1, GW_MAX_OPENING = 4 };

typedef struct gw_speech_vocabulary {
    const gw_tokenizer *tokenizer;
    int32_t end_of_text, start, translate, transcribe, start_of_lm, start_of_previous, no_speech, no_timestamps;
    int32_t first_timestamp;
    int32_t first_language, language_count; /* a model for English alone has one, and no token for it */
    const char **language_codes;
    bool multilingual;
} gw_speech_vocabulary;

/* What these four give lasts as long as `memory`. */
gw_status gw_speech_vocabulary_read(const gw_model *model, gw_arena *memory, gw_speech_vocabulary *out, gw_error *err);

/* With no special tokens added. */
gw_status gw_speech_encode(const gw_speech_vocabulary *vocabulary, gw_span text, gw_arena *memory, gw_id_list *out,
                           gw_error *err);

/* The text of those tokens that are below `limit`: valid UTF-8 with a closing NUL. */
gw_status gw_speech_decode(const gw_speech_vocabulary *vocabulary, gw_id_list tokens, int32_t limit, gw_arena *memory,
                           gw_span *out, gw_error *err);

/* The tokens that would begin a speaker's tag, a note in brackets or music. */
gw_status gw_non_speech_tokens(const gw_speech_vocabulary *vocabulary, gw_arena *memory, gw_id_list *out,
                               gw_error *err);

/* By its code or English name. */
gw_status gw_find_language(const gw_speech_vocabulary *vocabulary, const char *name, int32_t *out, gw_error *err);

/* Writes the tokens that a transcript starts with, at most GW_MAX_OPENING, and returns their number. */
int32_t gw_write_opening(const gw_speech_vocabulary *vocabulary, int32_t language, bool translates, bool timestamps,
                         int32_t *out);

gw_span gw_trim_spaces(gw_span text);
