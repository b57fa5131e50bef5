#include "text/byte_level.h"

#include "text/unicode.h"

/* Printable Latin-1 bytes stand for themselves. The others take the characters from U+0100 on, in order. */
enum { DELETE = 0x7F, NO_BREAK_SPACE = 0xA0, SOFT_HYPHEN = 0xAD };
enum { CHAR_OF_NUL = 0x100, CHAR_OF_DELETE = 0x121, CHAR_OF_SOFT_HYPHEN = 0x143 };

static int32_t char_of_byte(int32_t byte)
{
    if (byte <= ' ')
        return CHAR_OF_NUL + byte;
    if (byte >= DELETE && byte <= NO_BREAK_SPACE)
        return CHAR_OF_DELETE + byte - DELETE;
    return byte == SOFT_HYPHEN ? CHAR_OF_SOFT_HYPHEN : byte;
}

static int32_t byte_of_char(int32_t c)
{
    if (c < CHAR_OF_NUL)
        return char_of_byte(c) == c ? c : -1;
    if (c < CHAR_OF_DELETE)
        return c - CHAR_OF_NUL;
    if (c < CHAR_OF_SOFT_HYPHEN)
        return c - CHAR_OF_DELETE + DELETE;
    return c == CHAR_OF_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}

void gw_add_byte_chars(gw_span bytes, gw_bytes *out)
{
    char *room = gw_bytes_room(out, 2 * bytes.size);
    if (!room)
        return;
    size_t size = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        int32_t c = char_of_byte((unsigned char)bytes.data[i]);
        if (c >= 0x80) {
            room[size++] = (char)(0xC0 | c >> 6);
            c = 0x80 | (c & 0x3F);
        }
        room[size++] = (char)c;
    }
    out->size += size;
}

void gw_add_bytes_of_chars(gw_span token, gw_bytes *out)
{
    size_t size_before = out->size;
    for (size_t at = 0; at < token.size;) {
        int32_t byte = byte_of_char(gw_next_char(token, &at));
        if (byte < 0) {
            out->size = size_before;
            gw_bytes_add(out, token);
            return;
        }
        gw_bytes_add_byte(out, (unsigned)byte);
    }
}

typedef enum char_class { LETTER, NUMBER, SPACE, OTHER } char_class;

static inline char_class next_class(gw_span text, size_t *at)
{
    int32_t c = gw_next_char(text, at);
    if (c >= 0x80)
        return gw_is_letter(c) ? LETTER : gw_is_number(c) ? NUMBER : gw_is_space(c) ? SPACE : OTHER;
    if ((c | 0x20) >= 'a' && (c | 0x20) <= 'z')
        return LETTER;
    if (c == ' ' || (c >= '\t' && c <= '\r'))
        return SPACE;
    return c >= '0' && c <= '9' ? NUMBER : OTHER;
}

static size_t contraction_size(gw_span text)
{
    static const char *const contractions[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    for (size_t i = 0; i < GW_COUNT(contractions); i++)
        if (gw_starts_with(text, gw_span_of(contractions[i])))
            return strlen(contractions[i]);
    return 0;
}

size_t gw_byte_level_word_end(gw_span text, size_t at)
{
    size_t contraction = text.data[at] == '\'' ? contraction_size(gw_slice(text, at, text.size)) : 0;
    if (contraction)
        return at + contraction;
    /* A leading space joins the run that follows, whatever its class. */
    size_t end = at + (text.data[at] == ' ' && at + 1 < text.size);
    char_class class = next_class(text, &end);
    for (size_t next = end; end < text.size && next_class(text, &next) == class;)
        end = next;
    if (class != SPACE || end == text.size)
        return end;
    /* Spaces leave their last to the next word. */
    size_t last = end;
    gw_previous_char(text, &last);
    return last > at ? last : end;
}
