#include "cells.h"

#include "base/memory.h"

#include <string.h>

static size_t find(const char *text, size_t from, size_t size, char wanted)
{
    const char *found = memchr(text + from, wanted, size - from);
    return found ? (size_t)(found - text) : size;
}

static size_t skip_spaces(const char *text, size_t at, size_t size)
{
    while (at < size && text[at] == ' ')
        at++;
    return at;
}

/* Scans the last cell to its end, and leaves row->scanned on the delimiter or at the end of the text. */
static split_result finish_cell(cells *row, const char *text, size_t size)
{
    cell *last = &row->items[row->count - 1];
    if (!last->quoted) {
        last->end = row->scanned = find(text, last->start, size, row->delimiter);
        return SPLIT_DONE;
    }
    last->end = find(text, row->scanned, size, '"');
    while (last->end + 1 < size && text[last->end + 1] == '"')
        last->end = find(text, last->end + 2, size, '"');
    if (last->end == size) {
        row->scanned = size;
        return SPLIT_OPEN_QUOTE;
    }
    row->scanned = skip_spaces(text, last->end + 1, size);
    return row->scanned == size || text[row->scanned] == row->delimiter ? SPLIT_DONE : SPLIT_STRAY_QUOTE;
}

static split_result split_from(cells *row, const char *text, size_t size, size_t at, bool quoting)
{
    for (; at <= size; at = row->scanned + 1) {
        if (row->count == MOST_CELLS || !gw_reserve((void *)&row->items, &row->capacity, row->count + 1, sizeof(cell)))
            return SPLIT_TOO_MANY;
        size_t first = skip_spaces(text, at, size);
        bool quoted = quoting && first < size && text[first] == '"';
        row->scanned = quoted ? first + 1 : at;
        row->items[row->count++] = (cell){.start = row->scanned, .quoted = quoted};
        split_result result = finish_cell(row, text, size);
        if (result != SPLIT_DONE)
            return result;
    }
    return SPLIT_DONE;
}

split_result cells_split(cells *row, const char *text, size_t size, bool quoting)
{
    row->count = 0;
    return split_from(row, text, size, 0, quoting);
}

split_result cells_resume(cells *row, const char *text, size_t size)
{
    split_result result = finish_cell(row, text, size);
    return result == SPLIT_DONE ? split_from(row, text, size, row->scanned + 1, true) : result;
}
