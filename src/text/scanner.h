/* Reads JSON straight from its text, for vocabularies and merges. As a json-c tree, XLM-R's would take ten times the
 * file's size and most of the time to open it, and a key would end at its first \u0000. */
#pragma once

#include "base/status.h"
#include "text/bytes.h"

/* The text is UTF-8, and a NUL follows it. */
typedef struct gw_scanner {
    gw_span text;
    size_t at;
    gw_error *err;
} gw_scanner;

/* The next character that is not a space, left unread. NUL at the end. */
char gw_scan_peek(gw_scanner *s);
gw_status gw_scan_expect(gw_scanner *s, char c);
/* Fails with the line, and what was `expected` there. */
gw_status gw_scan_fail(const gw_scanner *s, const char *expected);

/* Reads an array or an object, by its opening bracket. `read` takes an item, or a key and its value. */
gw_status gw_scan_items(gw_scanner *s, char opening, gw_status (*read)(gw_scanner *s, void *context), void *context);

/* Adds the string's bytes to `out`. */
gw_status gw_scan_string(gw_scanner *s, gw_bytes *out);
gw_status gw_scan_id(gw_scanner *s, int32_t *out);

/* Python reads the nearest double. `tokenizers` rounds twice and is often a bit off, which decides ties. */
typedef enum gw_rounding { GW_ROUND_LIKE_TOKENIZERS, GW_ROUND_LIKE_PYTHON } gw_rounding;
gw_status gw_scan_number(gw_scanner *s, gw_rounding rounding, double *out);

/* Steps over a value, checking no more than it takes to find its end. */
gw_status gw_scan_skip(gw_scanner *s);
