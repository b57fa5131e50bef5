/* CSV and TSV as people save them.
 *
 * The header is the first row in which some delimiter sets the wanted name apart, so that finding it also finds the
 * delimiter and passes over any title. Commas and semicolons come with quoting. Tabs and single columns are written
 * both with and without it, so there a row's quotes count only if they are well formed. */
#include "records.h"

#include "base/memory.h"
#include "console.h"
#include "options.h"
#include "utf8.h"

#include <string.h>
#include <strings.h>

enum { MOST_TITLE_ROWS = 20, LONGEST_DOUBTFUL_QUOTE = 1 << 20 };

static span cell_text(const records *r, size_t column)
{
    const cell *c = &r->row.items[column];
    return (span){r->in.text + c->start, c->end - c->start};
}

static bool has_all_columns(const records *r, const char *line, size_t size)
{
    size_t count = 1;
    for (size_t i = 0; i < size; i++)
        count += line[i] == r->row.delimiter;
    return r->column_count > 1 && count == r->column_count;
}

/* Splits the current line, and those after it while a quote is open. If that quote is `doubtful`, gives up where the
 * next line looks like a row of its own. */
static gw_status split_quoted(records *r, bool doubtful, split_result *result, gw_error *err)
{
    lines *in = &r->in;
    *result = cells_split(&r->row, in->text, in->size, true);
    bool first_is_whole = *result == SPLIT_OPEN_QUOTE && doubtful && has_all_columns(r, in->text, in->size);
    while (*result == SPLIT_OPEN_QUOTE && !(doubtful && in->size - in->first_size > LONGEST_DOUBTFUL_QUOTE)) {
        size_t added = in->size + 1;
        bool found;
        GW_TRY(lines_extend(in, &found, err));
        if (!found || (first_is_whole && has_all_columns(r, in->text + added, in->size - added)))
            break;
        *result = cells_resume(&r->row, in->text, in->size);
    }
    return GW_OK;
}

static gw_status split_row(records *r, bool doubtful, gw_error *err)
{
    lines *in = &r->in;
    split_result result;
    GW_TRY(split_quoted(r, doubtful, &result, err));
    bool fits = result == SPLIT_DONE && r->row.count >= r->column_count;
    if (doubtful && !fits && (result != SPLIT_DONE || has_all_columns(r, in->text, in->first_size))) {
        lines_shrink(in);
        result = cells_split(&r->row, in->text, in->size, false);
    }
    if (result == SPLIT_OPEN_QUOTE)
        return LINES_FAIL(in, err,
                          "a quote opens here and is never closed: the file is cut off, or the quote is stray");
    if (result == SPLIT_STRAY_QUOTE)
        return LINES_FAIL(in, err,
                          "text follows the closing quote of cell %zu: put the whole cell in quotes, and double the "
                          "quotes inside it",
                          r->row.count);
    if (result == SPLIT_TOO_MANY)
        return LINES_FAIL(in, err, "the row has more cells than memory or the limit of %d allows", MOST_CELLS);
    return GW_OK;
}

/* How many columns bear the name: exactly or, failing that, nearly. */
static size_t find_column(const records *r, const char *name, size_t *column)
{
    size_t exact = 0, near = 0;
    for (size_t i = 0; i < r->row.count; i++) {
        span text = cell_text(r, i);
        if (span_is(text, name)) {
            exact++;
            *column = i;
        } else if (exact == 0 && name_resembles(text, name)) {
            near++;
            *column = i;
        }
    }
    return exact ? exact : near;
}

typedef struct header_search {
    char delimiters[5];
    char likeliest[2 * EXCERPT_BYTES]; /* the first of the widest rows, for the message if none is the header */
    size_t likeliest_width;
} header_search;

/* Leaves the row split by the delimiter that gives the most cells with the name among them. */
static gw_status try_header(records *r, header_search *search, bool *is_header, gw_error *err)
{
    char best = 0;
    size_t best_width = 0;
    for (const char *delimiter = search->delimiters; *delimiter; delimiter++) {
        r->row.delimiter = *delimiter;
        GW_TRY(split_row(r, true, err));
        size_t column, width = r->row.count;
        if (width > best_width && find_column(r, r->names[0], &column) > 0) {
            best = *delimiter;
            best_width = width;
        }
        if (width > search->likeliest_width) {
            utf8_excerpt(r->in.text, r->in.size, 200, search->likeliest, sizeof search->likeliest);
            search->likeliest_width = width;
        }
        lines_shrink(&r->in);
    }
    *is_header = best != 0;
    r->row.delimiter = (char)(best_width > 1 ? best : NO_DELIMITER);
    return *is_header ? split_row(r, true, err) : GW_OK;
}

static size_t filled_cells(const records *r)
{
    size_t count = 0;
    for (size_t i = 0; i < r->row.count; i++)
        count += span_trim(cell_text(r, i)).size > 0;
    return count;
}

static gw_status adopt_header(records *r, gw_error *err)
{
    for (size_t i = 0; i < r->field_count; i++) {
        size_t matches = find_column(r, r->names[i], &r->columns[i]);
        if (matches == 0)
            return LINES_FAIL(&r->in, err,
                              "no column \"%s\" in the header '%.*s': name the right one with --pair-field",
                              r->names[i], (int)gw_min((int64_t)r->in.size, 400), r->in.text);
        if (matches > 1)
            return LINES_FAIL(&r->in, err, "%zu columns are named \"%s\": rename all but one", matches, r->names[i]);
        span name = cell_text(r, r->columns[i]);
        r->padded[i] = name.size > 0 && (name.text[0] == ' ' || name.text[name.size - 1] == ' ');
    }
    r->column_count = r->row.count;
    r->doubtful_rows = filled_cells(r) == 1 && r->columns[0] == 0 ? MOST_TITLE_ROWS : 0;
    return GW_OK;
}

/* Excel's "sep=;", bare or in quotes. */
static char declared_delimiter(const lines *in)
{
    size_t quote = in->size > 0 && in->text[0] == '"';
    return (char)(in->size >= 5 + quote && strncasecmp(in->text + quote, "sep=", 4) == 0 ? in->text[4 + quote] : 0);
}

/* *found is false for a file with nothing in it. */
static gw_status read_header(records *r, bool *found, gw_error *err)
{
    header_search search = {0};
    memcpy(search.delimiters, r->format == INPUT_TSV ? "\t,;|" : ",;\t|", sizeof search.delimiters);
    int titles = 0;
    while (titles <= MOST_TITLE_ROWS) {
        GW_TRY(lines_next(&r->in, found, err));
        if (!*found)
            break;
        if (r->in.number == 1 && declared_delimiter(&r->in)) {
            search.delimiters[0] = declared_delimiter(&r->in);
            search.delimiters[1] = '\0';
            continue;
        }
        if (lines_blank(&r->in))
            continue;
        bool is_header;
        GW_TRY(try_header(r, &search, &is_header, err));
        if (is_header && titles > 0)
            console_warn("%s: the header is on line %lld; what is above it is skipped", r->in.name,
                         (long long)r->in.number);
        if (is_header)
            return adopt_header(r, err);
        titles++;
    }
    if (titles == 0)
        return GW_OK;
    return GW_FAIL(err, GW_BAD_FILE,
                   "%s: no column \"%s\" in the header '%s': name the right one with --field, add a header if there is "
                   "none, or read a text a line with --input-format text",
                   r->in.name, r->names[0], search.likeliest);
}

/* Several cells, of which one is the field's name. In prose a space would follow the delimiter. */
static bool looks_like_header(records *r)
{
    const char own = r->row.delimiter;
    bool found = false;
    for (const char *delimiter = r->format == INPUT_TSV ? "\t" : ",;\t|"; *delimiter && !found; delimiter++) {
        size_t column;
        r->row.delimiter = *delimiter;
        found = cells_split(&r->row, r->in.text, r->in.size, true) == SPLIT_DONE && filled_cells(r) > 1 &&
                find_column(r, r->names[0], &column) > 0 && cell_text(r, column).text[0] != ' ';
    }
    r->row.delimiter = own;
    return found;
}

/* A title that is the field's name cannot be told from a header until the true one comes. */
static void doubt_header(records *r)
{
    if (r->doubtful_rows == 0)
        return;
    r->doubtful_rows--;
    if (!looks_like_header(r))
        return;
    console_warn("%s: line %lld looks like a header, but is read as a record: if the \"%s\" above it is a title, "
                 "remove that line",
                 r->in.name, (long long)r->in.number, r->names[0]);
    r->doubtful_rows = 0;
}

static gw_status check_width(records *r, gw_error *err)
{
    for (size_t i = r->column_count; i < r->row.count; i++)
        if (span_trim(cell_text(r, i)).size > 0)
            return LINES_FAIL(&r->in, err,
                              "the row has %zu cells and the header %zu: put quotes around a text with a %s",
                              r->row.count, r->column_count,
                              r->row.delimiter == '\t'  ? "tab"
                              : r->row.delimiter == ',' ? "comma"
                                                        : "delimiter");
    if (r->row.count < r->column_count)
        tally_add(&r->short_rows, &r->in);
    return GW_OK;
}

static span field_value(const records *r, size_t field, char *room)
{
    size_t column = r->columns[field], size = 0;
    if (column >= r->row.count)
        return (span){"", 0};
    span text = cell_text(r, column);
    if (!r->row.items[column].quoted)
        return r->padded[field] ? span_trim(text) : text;
    for (size_t i = 0; i < text.size; i += text.text[i] == '"' ? 2 : 1)
        room[size++] = text.text[i];
    return (span){room, size};
}

gw_status table_next(records *r, bool *found, gw_error *err)
{
    if (r->column_count == 0) {
        GW_TRY(read_header(r, found, err));
        if (!*found)
            return GW_OK;
    }
    /* A blank line is a record only where one column makes it an empty cell. */
    do {
        GW_TRY(lines_next(&r->in, found, err));
        if (!*found)
            return GW_OK;
    } while (r->column_count > 1 && lines_blank(&r->in) && !memchr(r->in.text, r->row.delimiter, r->in.size));
    doubt_header(r);
    GW_TRY(split_row(r, r->row.delimiter == '\t' || r->column_count == 1, err));
    GW_TRY(check_width(r, err));
    if (!gw_reserve((void *)&r->scratch, &r->scratch_capacity, r->field_count * r->in.size + 1, 1))
        return GW_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < r->field_count; i++)
        r->values[i] = field_value(r, i, r->scratch + i * r->in.size);
    return GW_OK;
}
