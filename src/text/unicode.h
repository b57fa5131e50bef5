/* Properties of characters, as Hugging Face `tokenizers` sees them. Its parts carry different versions of Unicode, so
 * each question here is answered for the version of the part that asks it. */
#pragma once

#include "text/bytes.h"

/* Unicode 8: the BERT normaliser and the splitting at punctuation, which counts all of ASCII's symbols. */
bool gw_is_control(int32_t c);
bool gw_is_nonspacing_mark(int32_t c);
bool gw_is_punctuation(int32_t c);

/* Unicode 9: StripAccents and the normal forms, which leave alone what gw_postdates_normal_forms() is true of. */
bool gw_is_mark(int32_t c);
bool gw_postdates_normal_forms(int32_t c);

/* Unicode 16: \p{L}, \p{N} and \w in regular expressions. */
bool gw_is_letter(int32_t c);
bool gw_is_number(int32_t c);
bool gw_is_word_char(int32_t c);

/* Unicode 17: the rest. */
bool gw_is_numeric(int32_t c);
bool gw_is_space(int32_t c);
void gw_add_lowercase(int32_t c, gw_bytes *out);
/* The end of the grapheme cluster that starts at `at`. */
size_t gw_grapheme_end(gw_span text, size_t at);

/* As the Lowercase normalizer: a character at a time. */
void gw_lower_text(gw_span text, gw_bytes *out);

/* The end of the spaces that start at `at`, and the start of those that end there. */
size_t gw_skip_spaces(gw_span text, size_t at);
size_t gw_skip_spaces_back(gw_span text, size_t at);

/* NFD or NFKD; and NFC or NFKC of their result. `marks` is scratch. */
void gw_decompose(gw_span text, bool compatibility, gw_bytes *marks, gw_bytes *out);
void gw_compose(gw_span decomposed, gw_bytes *marks, gw_bytes *out);
