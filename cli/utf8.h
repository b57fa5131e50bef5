/* Checking UTF-8, and showing it safely. */
#pragma once

#include "base/common.h"

/* How much of a text is shown beside its result. */
enum { EXCERPT_CHARACTERS = 60, EXCERPT_BYTES = 4 * EXCERPT_CHARACTERS + 8 };

/* The length of the longest well-formed prefix. */
size_t utf8_valid_size(const char *text, size_t size);

/* Writes at most `characters` characters, then "..." if there are more, and a NUL. Control characters, which could
 * drive a terminal, become spaces, and malformed bytes question marks. */
void utf8_excerpt(const char *text, size_t size, size_t characters, char *out, size_t out_size);
