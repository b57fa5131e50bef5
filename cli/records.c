#include "records.h"

#include "base/memory.h"
#include "console.h"
#include "options.h"

#include <string.h>
#include <utf8proc.h>

/* A space, a tab, a no-break space, or the byte order mark of a file that was joined on. */
static const char *const paddings[] = {" ", "\t", "\xC2\xA0", "\xEF\xBB\xBF"};

span span_trim(span s)
{
    for (size_t before = 0; before != s.size;) {
        before = s.size;
        for (size_t i = 0; i < GW_COUNT(paddings); i++) {
            size_t size = strlen(paddings[i]);
            if (s.size >= size && memcmp(s.text, paddings[i], size) == 0)
                s = (span){s.text + size, s.size - size};
            if (s.size >= size && memcmp(s.text + s.size - size, paddings[i], size) == 0)
                s.size -= size;
        }
    }
    return s;
}

static int32_t take_lowercase(span *s)
{
    int32_t code;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)s->text, (utf8proc_ssize_t)s->size, &code);
    size = size > 0 ? size : 1;
    *s = (span){s->text + size, s->size - (size_t)size};
    return code < 0 ? code : utf8proc_tolower(code);
}

bool name_resembles(span name, const char *wanted)
{
    span a = span_trim(name), b = span_trim((span){wanted, strlen(wanted)});
    while (a.size > 0 && b.size > 0)
        if (take_lowercase(&a) != take_lowercase(&b))
            return false;
    return a.size == b.size;
}

gw_status records_open(records *r, const char *path, int format, const char *field, const char *pair_field,
                       gw_error *err)
{
    r->format = format;
    r->names[0] = field;
    r->names[1] = pair_field;
    r->field_count = pair_field ? 2 : 1;
    return lines_open(&r->in, path, err);
}

void tally_add(tally *t, const lines *in)
{
    if (t->count++ == 0)
        t->first_line = in->number;
}

static void warn_of(const tally *t, const lines *in, const char *what)
{
    if (t->count > 0)
        console_warn("%s: %lld record%s had %s; the first is on line %lld", in->name, (long long)t->count,
                     plural(t->count), what, (long long)t->first_line);
}

gw_status records_next(records *r, bool *found, gw_error *err)
{
    if (r->format == INPUT_TEXT) {
        GW_TRY(lines_next(&r->in, found, err));
        r->values[0] = (span){r->in.text, r->in.size};
        return GW_OK;
    }
    GW_TRY(r->format == INPUT_JSONL ? json_lines_next(r, found, err) : table_next(r, found, err));
    if (!*found) {
        warn_of(&r->short_rows, &r->in, "fewer cells than the header");
        warn_of(&r->empty_texts, &r->in, "an empty text");
    } else if (span_trim(r->values[0]).size == 0 || (r->field_count > 1 && span_trim(r->values[1]).size == 0)) {
        tally_add(&r->empty_texts, &r->in);
    }
    return GW_OK;
}

void records_close(records *r)
{
    json_lines_close(r);
    gw_free(r->row.items);
    gw_free(r->scratch);
    lines_close(&r->in);
}
