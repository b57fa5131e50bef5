/* Unicode's normal forms, from utf8proc's data on single characters. Its own routine for whole strings allocates, and
 * sorts a run of marks in quadratic time. */
#include "text/unicode.h"

#include <utf8proc.h>

enum { NO_CLASS = 256, LONGEST_DECOMPOSITION = 18, FIRST_MARK = 0x300 };

static int combining_class(int32_t c)
{
    int class = c < FIRST_MARK ? 0 : utf8proc_get_property(c)->combining_class;
    return class && gw_postdates_normal_forms(c) ? 0 : class;
}

/* Moves the marks to `out`, sorted stably by class. Each class that occurs costs a pass, and there are under 60. */
static void flush_sorted(gw_bytes *marks, gw_bytes *out)
{
    gw_span run = gw_bytes_span(marks);
    for (int wanted = 0, next; run.size && wanted != NO_CLASS; wanted = next) {
        next = NO_CLASS;
        for (size_t at = 0; at < run.size;) {
            int32_t c = gw_next_char(run, &at);
            int class = combining_class(c);
            if (class == wanted)
                gw_bytes_add_char(out, c);
            else if (class > wanted && class < next)
                next = class;
        }
    }
    out->failed |= marks->failed;
    gw_bytes_clear(marks);
}

void gw_decompose(gw_span text, bool compatibility, gw_bytes *marks, gw_bytes *out)
{
    utf8proc_option_t options = UTF8PROC_DECOMPOSE;
    if (compatibility)
        options |= UTF8PROC_COMPAT;
    for (size_t at = 0; at < text.size;) {
        if ((unsigned char)text.data[at] < 0x80) {
            size_t end = at + gw_ascii_prefix(gw_slice(text, at, text.size));
            flush_sorted(marks, out);
            gw_bytes_add(out, gw_slice(text, at, end));
            at = end;
            continue;
        }
        int32_t c = gw_next_char(text, &at), parts[LONGEST_DECOMPOSITION];
        int64_t count = utf8proc_decompose_char(c, parts, LONGEST_DECOMPOSITION, options, NULL);
        if (count < 1 || count > LONGEST_DECOMPOSITION || (parts[0] != c && gw_postdates_normal_forms(c))) {
            parts[0] = c;
            count = 1;
        }
        for (int64_t i = 0; i < count; i++) {
            bool is_mark = combining_class(parts[i]) != 0;
            if (!is_mark && marks->size)
                flush_sorted(marks, out);
            gw_bytes_add_char(is_mark ? marks : out, parts[i]);
        }
    }
    flush_sorted(marks, out);
}

/* Puts the composite of the two in *starter, if they have one. */
static bool combine(int32_t *starter, int32_t c)
{
    /* utf8proc takes this vowel for an empty final consonant, and drops it. */
    enum { HANGUL_O_YAE = 0x11A7 };
    int32_t pair[] = {*starter, c};
    if (*starter < 0 || c < FIRST_MARK || c == HANGUL_O_YAE)
        return false;
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are flags */
    if (utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1 ||
        gw_postdates_normal_forms(pair[0]))
        return false;
    *starter = pair[0];
    return true;
}

static void flush_starter(int32_t starter, gw_bytes *marks, gw_bytes *out)
{
    if (starter >= 0)
        gw_bytes_add_char(out, starter);
    flush_sorted(marks, out);
}

void gw_compose(gw_span decomposed, gw_bytes *marks, gw_bytes *out)
{
    int32_t starter = -1;
    int last_class = -1; /* of the latest mark that stayed apart, which blocks those of no higher class */
    for (size_t at = 0; at < decomposed.size;) {
        int32_t c = gw_next_char(decomposed, &at);
        int class = combining_class(c);
        if (class > last_class && combine(&starter, c))
            continue;
        if (class) {
            gw_bytes_add_char(marks, c);
            last_class = class;
        } else {
            flush_starter(starter, marks, out);
            starter = c;
            last_class = -1;
        }
    }
    flush_starter(starter, marks, out);
}
