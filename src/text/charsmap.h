/* SentencePiece's precompiled normaliser: a double-array trie from strings to their replacements. */
#pragma once

#include "text/component.h"

typedef struct gw_charsmap {
    const unsigned char *units; /* 32 bits each, little-endian */
    size_t unit_count;
    gw_span replacements; /* each ends with a NUL */
    bool keeps_printable_ascii;
} gw_charsmap;

gw_status gw_charsmap_read(const json_object *json, gw_arena *arena, gw_charsmap *out, gw_error *err);
void gw_charsmap_apply(const gw_charsmap *map, gw_span text, gw_bytes *out);
