/* JSON Lines: an object a line. Blank lines are not records. */
#include "records.h"

#include "base/memory.h"
#include "utf8.h"

#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { DEEPEST_NESTING = 256 };

/* The value of the \uXXXX at `text`, or 0. */
static long escaped_unit(const char *text)
{
    char digits[5] = {text[2], text[3], text[4], text[5]};
    return text[0] == '\\' && text[1] == 'u' ? strtol(digits, NULL, 16) : 0;
}

/* json-c 0.16 takes characters such as U+2D800 for surrogates when they are escaped, so it gets those as UTF-8. */
static gw_status unescape_misread_pairs(records *r, span *line, gw_error *err)
{
    enum { ESCAPE = 6, PAIR = 2 * ESCAPE };
    if (!memmem(line->text, line->size, "\\u", 2))
        return GW_OK;
    if (!gw_reserve((void *)&r->scratch, &r->scratch_capacity, line->size, 1))
        return GW_OUT_OF_MEMORY(err);
    size_t size = 0;
    for (const char *at = line->text, *end = at + line->size; at < end;) {
        long high = *at == '\\' && end - at >= PAIR ? escaped_unit(at) : 0;
        long low = high >> 10 == 0xD800 >> 10 ? escaped_unit(at + ESCAPE) : 0;
        long code = 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
        if (low >> 10 == 0xDC00 >> 10 && (code & 0xF800) == 0xD800) {
            size += (size_t)utf8proc_encode_char((int32_t)code, (uint8_t *)r->scratch + size);
            at += PAIR;
            continue;
        }
        if (*at == '\\' && end - at > 1)
            r->scratch[size++] = *at++;
        r->scratch[size++] = *at++;
    }
    *line = (span){r->scratch, size};
    return GW_OK;
}

static gw_status parse_line(records *r, span line, gw_error *err)
{
    if (!r->parser)
        r->parser = json_tokener_new_ex(DEEPEST_NESTING);
    if (!r->parser)
        return GW_OUT_OF_MEMORY(err);
    if (line.text[0] == '[')
        return LINES_FAIL(&r->in, err, "found a JSON array, not an object a line: \"jq -c '.[]'\" converts a file");
    if (line.text[0] != '{')
        return LINES_FAIL(
            &r->in, err, "expected a JSON object such as {\"%s\": \"...\"}; for a text a line, add --input-format text",
            r->names[0]);
    json_tokener_reset(r->parser);
    json_tokener_set_flags(r->parser, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    json_object_put(r->object);
    r->object = json_tokener_parse_ex(r->parser, line.text, (int)line.size);
    enum json_tokener_error error = json_tokener_get_error(r->parser);
    size_t end = json_tokener_get_parse_end(r->parser);
    if (error == json_tokener_continue)
        return LINES_FAIL(&r->in, err,
                          "the JSON object does not end on its line: the file is cut off, or indented ('jq -c .' puts "
                          "an object on a line)");
    if (!r->object)
        return LINES_FAIL(&r->in, err, "not valid JSON at byte %zu: %s", end + 1, json_tokener_error_desc(error));
    if (end < line.size)
        return LINES_FAIL(&r->in, err, "more follows the JSON object, at byte %zu: put one object on a line", end + 1);
    return GW_OK;
}

static gw_status find_value(records *r, const char *name, json_object **value, gw_error *err)
{
    if (json_object_object_get_ex(r->object, name, value))
        return GW_OK;
    int matches = 0;
    char keys[200] = "";
    for (struct lh_entry *entry = lh_table_head(json_object_get_object(r->object)); entry;
         entry = lh_entry_next(entry)) {
        const char *key = lh_entry_k(entry);
        if (name_resembles((span){key, strlen(key)}, name)) {
            *value = lh_entry_v(entry);
            matches++;
        }
        size_t used = strlen(keys);
        (void)snprintf(keys + used, sizeof keys - used, "%s\"%s\"", used ? ", " : "", key);
    }
    if (matches == 1)
        return GW_OK;
    return LINES_FAIL(&r->in, err, "no field \"%s\" among {%s}: name the right one with %s", name, keys,
                      name == r->names[0] ? "--field" : "--pair-field");
}

static gw_status read_text(records *r, const char *name, json_object *value, span *text, gw_error *err)
{
    json_type type = json_object_get_type(value);
    if (type == json_type_null) {
        *text = (span){"", 0};
        return GW_OK;
    }
    if (type != json_type_string)
        return LINES_FAIL(&r->in, err, "\"%s\" is of type %s, not a string", name, json_type_to_name(type));
    *text = (span){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
    if (utf8_valid_size(text->text, text->size) < text->size)
        return LINES_FAIL(&r->in, err, "\"%s\" has an escape that is not a character", name);
    return GW_OK;
}

gw_status json_lines_next(records *r, bool *found, gw_error *err)
{
    span line;
    do {
        GW_TRY(lines_next(&r->in, found, err));
        if (!*found)
            return GW_OK;
        line = span_trim((span){r->in.text, r->in.size});
    } while (line.size == 0);
    GW_TRY(unescape_misread_pairs(r, &line, err));
    GW_TRY(parse_line(r, line, err));
    for (size_t i = 0; i < r->field_count; i++) {
        json_object *value = NULL;
        GW_TRY(find_value(r, r->names[i], &value, err));
        GW_TRY(read_text(r, r->names[i], value, &r->values[i], err));
    }
    return GW_OK;
}

void json_lines_close(records *r)
{
    json_object_put(r->object);
    if (r->parser)
        json_tokener_free(r->parser);
}
