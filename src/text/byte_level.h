/* GPT-2's scheme: words are cut by a fixed pattern, and each of their bytes is written as a printable character. */
#pragma once

#include "text/bytes.h"

void gw_add_byte_chars(gw_span bytes, gw_bytes *out);
/* The way back. A token with a character that stands for no byte is added as it is. */
void gw_add_bytes_of_chars(gw_span token, gw_bytes *out);

/* The end of the match at `at` of 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+ */
size_t gw_byte_level_word_end(gw_span text, size_t at);
