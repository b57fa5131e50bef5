/* A file as lines of valid UTF-8, whatever its line ends, and from UTF-16 too.
 *
 * The reader shows a window of one line, which can grow by the lines after it for a record that spans several. */
#pragma once

#include "encoding.h"

enum { LONGEST_RECORD_MIB = 64, READ_BYTES = 1 << 16 };

typedef struct lines {
    const char *name;
    const char *text; /* the window, with \n between its lines and none after them; lasts until the next call */
    size_t size;
    int64_t number; /* of the window's first line, from 1 */

    /* Called before a read that may have to wait. */
    gw_status (*before_read)(void *user, gw_error *err);
    void *user;

    int descriptor;
    int64_t file_bytes; /* 0 unless it is a regular file */
    int64_t bytes_read, bytes_decoded;
    encoding encoding;
    bool detected, ended;
    int carriage_returns; /* just seen, so that the \n of \r\n adds nothing */
    unsigned char raw[READ_BYTES];
    size_t raw_size;

    char *decoded;
    size_t decoded_size, capacity;
    size_t start, first_size; /* of the window in `decoded`, and of its first line */
    int64_t count;            /* lines in the window */
} lines;

/* Fills a zeroed struct; "-" is standard input. Close it after a failure too. */
gw_status lines_open(lines *in, const char *path, gw_error *err);
void lines_close(lines *in);

/* Moves the window to the line after it. */
gw_status lines_next(lines *in, bool *found, gw_error *err);
/* Adds the line after it to the window. */
gw_status lines_extend(lines *in, bool *found, gw_error *err);
/* Back to the window's first line; the others will be read again. */
void lines_shrink(lines *in);

bool lines_blank(const lines *in);
/* How much of the file lies before the window's end, or -1 if its size is unknown. */
double lines_fraction(const lines *in);

/* Puts the file's name and the window's line before the reason. */
#define LINES_FAIL(in, err, ...)                                                                                       \
    (gw_error_set((err), __VA_ARGS__), gw_error_prefix((err), "%s, line %lld", (in)->name, (long long)(in)->number),   \
     GW_BAD_FILE)
