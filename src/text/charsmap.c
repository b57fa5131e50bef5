#include "text/charsmap.h"

#include "text/unicode.h"

enum { UNIT_BYTES = 4, LONGEST_REPLACEMENT = 256, LONGEST_MAPPED_CLUSTER = 5 };

static uint32_t little_endian(const unsigned char *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* A unit is a label (bits 0 to 7), whether a key ends here (8) and the offset of its children (9 to 31). A unit with
 * bit 31 set holds a key's value instead, and matches no label. */
#define VALUE_FLAG 0x80000000U

static uint32_t unit_at(const gw_charsmap *map, size_t index)
{
    return index < map->unit_count ? little_endian(map->units + index * UNIT_BYTES) : UINT32_MAX;
}

static size_t children_offset(uint32_t unit)
{
    return (size_t)(unit >> 10) << (unit & 0x200 ? 8 : 0);
}

static bool has_label(uint32_t unit, unsigned label)
{
    return (unit & (VALUE_FLAG | 0xFF)) == label;
}

/* Adds the replacement of the shortest key that `text` starts with. The reference drops the rest of `text`. */
static bool add_replacement(const gw_charsmap *map, gw_span text, gw_bytes *out)
{
    size_t node = children_offset(unit_at(map, 0));
    for (size_t i = 0; i < text.size && text.data[i]; i++) {
        node ^= (unsigned char)text.data[i];
        uint32_t unit = unit_at(map, node);
        if (!has_label(unit, (unsigned char)text.data[i]))
            return false;
        node ^= children_offset(unit);
        if (unit & 0x100) {
            size_t start = unit_at(map, node) & ~VALUE_FLAG;
            if (start >= map->replacements.size || gw_utf8_continues(map->replacements.data[start]))
                return false;
            gw_bytes_add(out, gw_span_of(map->replacements.data + start));
            return true;
        }
    }
    return false;
}

static void add_cluster(const gw_charsmap *map, gw_span cluster, gw_bytes *out)
{
    if (cluster.size <= LONGEST_MAPPED_CLUSTER && add_replacement(map, cluster, out))
        return;
    for (size_t start = 0, end = 0; start < cluster.size; start = end) {
        gw_next_char(cluster, &end);
        if (!add_replacement(map, gw_slice(cluster, start, end), out))
            gw_bytes_add(out, gw_slice(cluster, start, end));
    }
}

static bool is_printable_ascii(char byte)
{
    return byte >= ' ' && byte <= '~';
}

void gw_charsmap_apply(const gw_charsmap *map, gw_span text, gw_bytes *out)
{
    for (size_t at = 0, end; at < text.size; at = end) {
        for (end = at; map->keeps_printable_ascii && end < text.size && is_printable_ascii(text.data[end]);)
            end++;
        /* The last of such a run may be the base of a mark. */
        if (end > at && end < text.size)
            end--;
        if (end > at) {
            gw_bytes_add(out, gw_slice(text, at, end));
        } else {
            end = gw_grapheme_end(text, at);
            add_cluster(map, gw_slice(text, at, end), out);
        }
    }
}

/* No key is a printable ASCII character, and none starts with a space. */
static bool keeps_printable_ascii(const gw_charsmap *map)
{
    size_t root = children_offset(unit_at(map, 0));
    for (unsigned c = ' '; c <= '~'; c++) {
        uint32_t unit = unit_at(map, root ^ c);
        if (has_label(unit, c) && (c == ' ' || (unit & 0x100)))
            return false;
    }
    return true;
}

static bool decode_base64(gw_span text, unsigned char *out, size_t *size)
{
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0, bit_count = 0;
    while (text.size && text.data[text.size - 1] == '=')
        text.size--;
    for (size_t i = 0; i < text.size; i++) {
        const char *digit = memchr(alphabet, text.data[i], sizeof alphabet - 1);
        if (!digit)
            return false;
        bits = bits << 6 | (uint32_t)(digit - alphabet);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            out[(*size)++] = (unsigned char)(bits >> bit_count);
        }
    }
    return true;
}

/* The blob is the size of the trie, the trie, and the replacements. A NUL follows it. */
static bool split_blob(const unsigned char *blob, size_t size, gw_charsmap *out)
{
    if (size < UNIT_BYTES || little_endian(blob) > size - UNIT_BYTES)
        return false;
    out->units = blob + UNIT_BYTES;
    out->unit_count = little_endian(blob) / UNIT_BYTES;
    out->replacements = gw_slice((gw_span){(const char *)blob, size}, (1 + out->unit_count) * UNIT_BYTES, size);
    for (size_t at = 0, length; at < out->replacements.size; at += length + 1) {
        length = strlen(out->replacements.data + at);
        if (length > LONGEST_REPLACEMENT)
            return false;
    }
    return gw_utf8_prefix(out->replacements) == out->replacements.size;
}

gw_status gw_charsmap_read(const json_object *json, gw_arena *arena, gw_charsmap *out, gw_error *err)
{
    const char *base64 = "";
    GW_TRY(gw_json_get_string(json, "precompiled_charsmap", GW_REQUIRED, &base64, err));
    gw_span text = gw_span_of(base64);
    size_t size = 0;
    unsigned char *blob = gw_arena_alloc(arena, text.size / 4 + 2, 3);
    if (!blob)
        return GW_OUT_OF_MEMORY(err);
    if (!decode_base64(text, blob, &size) || !split_blob(blob, size, out))
        return GW_FAIL(err, GW_BAD_FILE, "\"precompiled_charsmap\" is damaged");
    out->keeps_printable_ascii = keeps_printable_ascii(out);
    return GW_OK;
}
