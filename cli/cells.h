/* Splits a CSV or TSV record into cells. */
#pragma once

#include "base/common.h"

enum { MOST_CELLS = 1 << 20, NO_DELIMITER = '\n' };

/* Offsets into the record, inside any quotes. A quoted cell's own quotes are still doubled. */
typedef struct cell {
    size_t start, end;
    bool quoted;
} cell;

typedef struct cells {
    cell *items;
    size_t count, capacity;
    char delimiter;
    size_t scanned; /* where a quote left open is taken up again */
} cells;

typedef enum split_result {
    SPLIT_DONE,
    SPLIT_OPEN_QUOTE,  /* the record goes on in the next line */
    SPLIT_STRAY_QUOTE, /* text follows a closing quote */
    SPLIT_TOO_MANY     /* for the limit, or for memory */
} split_result;

/* Without `quoting`, a quote is a character like any other. */
split_result cells_split(cells *row, const char *text, size_t size, bool quoting);
/* After SPLIT_OPEN_QUOTE, with the same text made longer. */
split_result cells_resume(cells *row, const char *text, size_t size);
