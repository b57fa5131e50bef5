#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define WORD_CHARS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"
#define WORD_CLASS "[" WORD_CHARS "\\xB2\\xB3\\xB9\\xBC-\\xBE]"

/* PCRE2's spelling of an escape that means something else to it: its \s takes U+180E, and its \w no marks. */
static const char *respell(char escaped, bool in_class)
{
    switch (escaped) {
    case 's':
        return "\\p{White_Space}";
    case 'S':
        return "\\P{White_Space}";
    case 'w':
        return in_class ? WORD_CHARS : WORD_CLASS;
    case 'W':
        return in_class ? NULL : "(?:(?!" WORD_CLASS ")\\p{Any})";
    case 'b':
        return in_class ? NULL : "(?:(?<=" WORD_CLASS ")(?!" WORD_CLASS ")|(?<!" WORD_CLASS ")(?=" WORD_CLASS "))";
    case 'h':
        return in_class ? "0-9A-Fa-f" : "[0-9A-Fa-f]";
    case 'v':
        return "\\x0B";
    default:
        return NULL;
    }
}

static gw_status translate(gw_span regex, gw_bytes *out, gw_error *err)
{
    bool in_class = false;
    for (size_t at = 0; at < regex.size; at++) {
        gw_span rest = gw_slice(regex, at, regex.size);
        if (rest.data[0] == '\\' && rest.size > 1) {
            const char *spelling = respell(rest.data[1], in_class);
            gw_bytes_add(out, spelling ? gw_span_of(spelling) : gw_slice(rest, 0, 2));
            at++;
            continue;
        }
        /* PCRE2 would take these for plain characters, and match something else. */
        if (in_class && (rest.data[0] == '[' || gw_starts_with(rest, gw_span_of("&&"))))
            return GW_FAIL(err, GW_UNSUPPORTED, "\"%.*s\" nests character classes, which is not supported",
                           GW_QUOTE(regex));
        if (rest.data[0] == '[' || rest.data[0] == ']')
            in_class = rest.data[0] == '[';
        gw_bytes_add(out, gw_slice(rest, 0, 1));
    }
    return out->failed ? GW_OUT_OF_MEMORY(err) : GW_OK;
}

static gw_status compile(gw_span source, gw_span as_written, uint32_t options, gw_pattern **out, gw_error *err)
{
    int code;
    PCRE2_SIZE offset;
    *out = pcre2_compile((PCRE2_SPTR)source.data, source.size, PCRE2_UTF | options, &code, &offset, NULL);
    if (*out) {
        /* Without the JIT, the interpreter serves. */
        (void)pcre2_jit_compile(*out, PCRE2_JIT_COMPLETE);
        return GW_OK;
    }
    if (code == PCRE2_ERROR_HEAP_FAILED)
        return GW_OUT_OF_MEMORY(err);
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return GW_FAIL(err, GW_UNSUPPORTED, "cannot compile \"%.*s\": %s", GW_QUOTE(as_written), (const char *)reason);
}

gw_status gw_pattern_read(const json_object *component, gw_pattern **out, gw_error *err)
{
    json_object *pattern = NULL;
    gw_span text = {0};
    GW_TRY(gw_json_get(component, "pattern", GW_REQUIRED, json_type_object, &pattern, err));
    GW_TRY(gw_read_span(pattern, "String", GW_OPTIONAL, NULL, &text, err));
    if (text.data)
        return compile(text, text, PCRE2_LITERAL, out, err);
    GW_TRY(gw_read_span(pattern, "Regex", GW_REQUIRED, NULL, &text, err));
    gw_bytes translated = {0};
    gw_status status = translate(text, &translated, err);
    if (status == GW_OK)
        status =
            compile(gw_bytes_span(&translated), text, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, out, err);
    gw_free(translated.data);
    return status;
}

void gw_pattern_free(gw_pattern *pattern)
{
    pcre2_code_free(pattern);
}

void gw_matcher_free(gw_matcher *matcher)
{
    pcre2_match_data_free(matcher);
}

static gw_status find(const gw_pattern *pattern, gw_span text, size_t from, gw_matcher *matcher, gw_match *match,
                      gw_error *err)
{
    PCRE2_SPTR subject = (PCRE2_SPTR)text.data;
    int code = pcre2_match(pattern, subject, text.size, from, PCRE2_NO_UTF_CHECK, matcher, NULL);
    if (code == PCRE2_ERROR_JIT_STACKLIMIT)
        code = pcre2_match(pattern, subject, text.size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, matcher, NULL);
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(matcher);
    *match = code < 0 ? (gw_match){0} : (gw_match){true, ends[0], ends[1]};
    if (code >= 0 || code == PCRE2_ERROR_NOMATCH)
        return GW_OK;
    if (code == PCRE2_ERROR_NOMEMORY)
        return GW_OUT_OF_MEMORY(err);
    return GW_FAIL(err, GW_UNSUPPORTED, "a regular expression of the tokenizer backtracks too much on this text");
}

gw_status gw_pattern_next(const gw_pattern *pattern, gw_span text, gw_matcher **matcher, gw_match *match, gw_error *err)
{
    if (!*matcher)
        *matcher = pcre2_match_data_create(1, NULL);
    if (!*matcher)
        return GW_OUT_OF_MEMORY(err);
    gw_match previous = *match;
    GW_TRY(find(pattern, text, previous.end, *matcher, match, err));
    if (!previous.found || !match->found || match->end > previous.end)
        return GW_OK;
    /* An empty match does not count where the last one ended. */
    match->found = false;
    if (previous.end == text.size)
        return GW_OK;
    gw_next_char(text, &previous.end);
    return find(pattern, text, previous.end, *matcher, match, err);
}

gw_status gw_pattern_replace(const gw_pattern *pattern, gw_span text, gw_span replacement, gw_matcher **matcher,
                             gw_bytes *out, gw_error *err)
{
    size_t done = 0;
    for (gw_match match = {0}; text.size; done = match.end) {
        GW_TRY(gw_pattern_next(pattern, text, matcher, &match, err));
        if (!match.found)
            break;
        gw_bytes_add(out, gw_slice(text, done, match.start));
        gw_bytes_add(out, replacement);
    }
    gw_bytes_add(out, gw_slice(text, done, text.size));
    return GW_OK;
}
