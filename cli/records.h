/* The texts of a file: one a line, or a field or two of each JSON Lines, CSV or TSV record. */
#pragma once

#include "cells.h"
#include "lines.h"
#include "span.h"

enum { MOST_FIELDS = 2 };

typedef struct tally {
    int64_t count, first_line;
} tally;

typedef struct records {
    lines in;
    int format;
    size_t field_count;
    const char *names[MOST_FIELDS];
    span values[MOST_FIELDS];      /* of the latest record; they last until the next */
    tally short_rows, empty_texts; /* often a footer, a separator or the wrong field, so they earn a warning */
    char *scratch;                 /* the record's texts, where they differ from the file's bytes */
    size_t scratch_capacity;

    /* JSON Lines */
    struct json_tokener *parser;
    struct json_object *object;

    /* CSV and TSV */
    cells row;
    size_t column_count; /* 0 until the header is read */
    int doubtful_rows;   /* that may yet be the true header, if this one is a title */
    size_t columns[MOST_FIELDS];
    bool padded[MOST_FIELDS]; /* the header has spaces around the name, so the cells' are padding too */
} records;

/* Fills a zeroed struct; `pair_field` may be NULL. Close it after a failure too. */
gw_status records_open(records *r, const char *path, int format, const char *field, const char *pair_field,
                       gw_error *err);
gw_status records_next(records *r, bool *found, gw_error *err);
void records_close(records *r);

/* For the readers of each format. */
gw_status json_lines_next(records *r, bool *found, gw_error *err);
void json_lines_close(records *r);
gw_status table_next(records *r, bool *found, gw_error *err);

void tally_add(tally *t, const lines *in);
span span_trim(span s);
/* Whether `name` is `wanted`, give or take letter case and padding. */
bool name_resembles(span name, const char *wanted);
