#include "text/scanner.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

char gw_scan_peek(gw_scanner *s)
{
    for (;; s->at++) {
        char c = s->text.data[s->at];
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t')
            return c;
    }
}

gw_status gw_scan_fail(const gw_scanner *s, const char *expected)
{
    if (s->at >= s->text.size)
        return GW_FAIL(s->err, GW_BAD_FILE, "the file is cut off after %zu bytes: download it again", s->text.size);
    size_t line = 1;
    for (size_t i = 0; i < s->at; i++)
        line += s->text.data[i] == '\n';
    return GW_FAIL(s->err, GW_BAD_FILE, "line %zu (byte %zu): expected %s", line, s->at, expected);
}

static bool take(gw_scanner *s, char c)
{
    bool found = gw_scan_peek(s) == c;
    s->at += found;
    return found;
}

gw_status gw_scan_expect(gw_scanner *s, char c)
{
    return take(s, c) ? GW_OK : gw_scan_fail(s, (char[]){'\'', c, '\'', '\0'});
}

gw_status gw_scan_items(gw_scanner *s, char opening, gw_status (*read)(gw_scanner *s, void *context), void *context)
{
    char closing = opening == '[' ? ']' : '}';
    GW_TRY(gw_scan_expect(s, opening));
    if (take(s, closing))
        return GW_OK;
    do
        GW_TRY(read(s, context));
    while (take(s, ','));
    return gw_scan_expect(s, closing);
}

/* The value of a \uXXXX, or -1. */
static int32_t scan_code_unit(gw_scanner *s)
{
    if (s->text.data[s->at] != '\\' || s->text.data[s->at + 1] != 'u')
        return -1;
    s->at += 2;
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, s->at++) {
        int digit = gw_hex_digit(s->text.data[s->at]);
        if (digit < 0)
            return -1;
        unit = unit * 16 + digit;
    }
    return unit;
}

static gw_status scan_escape(gw_scanner *s, gw_bytes *out)
{
    static const char written[] = "\"\\/bfnrt", meant[] = "\"\\/\b\f\n\r\t";
    const char *simple = memchr(written, s->text.data[s->at + 1], sizeof written - 1);
    if (simple) {
        gw_bytes_add_byte(out, (unsigned char)meant[simple - written]);
        s->at += 2;
        return GW_OK;
    }
    int32_t c = scan_code_unit(s);
    if (c >= 0xD800 && c <= 0xDFFF) {
        int32_t low = c < 0xDC00 ? scan_code_unit(s) : -1;
        c = low >= 0xDC00 && low <= 0xDFFF ? 0x10000 + (c - 0xD800) * 0x400 + (low - 0xDC00) : -1;
    }
    if (c < 0)
        return gw_scan_fail(s, "an escaped character");
    gw_bytes_add_char(out, c);
    return GW_OK;
}

gw_status gw_scan_string(gw_scanner *s, gw_bytes *out)
{
    if (!take(s, '"'))
        return gw_scan_fail(s, "a string");
    for (;;) {
        size_t end = s->at;
        while (s->text.data[end] && s->text.data[end] != '"' && s->text.data[end] != '\\')
            end++;
        gw_bytes_add(out, gw_slice(s->text, s->at, end));
        s->at = end;
        if (s->text.data[end] != '\\')
            break;
        GW_TRY(scan_escape(s, out));
    }
    return out->failed ? GW_OUT_OF_MEMORY(s->err) : gw_scan_expect(s, '"');
}

/* Appends digits to *value, and returns how many there were. Those that do not fit are counted in *dropped. */
static int64_t scan_digits(gw_scanner *s, uint64_t *value, int64_t *dropped)
{
    int64_t count = 0;
    for (unsigned digit; (digit = (unsigned)(s->text.data[s->at] - '0')) < 10; s->at++, count++) {
        if (*dropped || *value > (UINT64_MAX - digit) / 10)
            ++*dropped;
        else
            *value = *value * 10 + digit;
    }
    return count;
}

gw_status gw_scan_id(gw_scanner *s, int32_t *out)
{
    uint64_t value = 0;
    int64_t dropped = 0;
    gw_scan_peek(s);
    if (scan_digits(s, &value, &dropped) == 0 || value > INT32_MAX)
        return gw_scan_fail(s, "an id from 0 to 2147483647");
    *out = (int32_t)value;
    return GW_OK;
}

static double scale(uint64_t digits, int64_t exponent, gw_rounding rounding)
{
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    bool in_table = exponent <= 0 && -exponent < (int64_t)GW_COUNT(powers);
    if (in_table && rounding == GW_ROUND_LIKE_TOKENIZERS)
        return (double)digits / powers[-exponent];
    if (in_table && LDBL_MANT_DIG >= 64) {
        /* Both operands are exact, so rounding the quotient again errs only if it is halfway between two doubles. */
        long double quotient = (long double)digits / powers[-exponent];
        double nearest = (double)quotient;
        long double mirrored = quotient + (quotient - nearest);
        if (quotient == nearest || mirrored != (double)mirrored)
            return nearest;
    }
    /* Without a decimal point, so that the locale has no say. */
    char number[48];
    snprintf(number, sizeof number, "%llue%lld", (unsigned long long)digits, (long long)exponent);
    return strtod(number, NULL);
}

gw_status gw_scan_number(gw_scanner *s, gw_rounding rounding, double *out)
{
    enum { HUGE_EXPONENT = 9999 };
    bool negative = take(s, '-');
    uint64_t digits = 0, power = 0;
    int64_t dropped = 0, exponent = 0;
    if (scan_digits(s, &digits, &dropped) == 0)
        return gw_scan_fail(s, "a number");
    if (take(s, '.'))
        exponent -= scan_digits(s, &digits, &dropped);
    exponent += dropped;
    if (take(s, 'e') || take(s, 'E')) {
        int64_t sign = !take(s, '+') && take(s, '-') ? -1 : 1;
        dropped = 0;
        if (scan_digits(s, &power, &dropped) == 0)
            return gw_scan_fail(s, "an exponent");
        exponent += sign * (int64_t)(power < HUGE_EXPONENT ? power : HUGE_EXPONENT);
    }
    *out = scale(digits, exponent, rounding) * (negative ? -1 : 1);
    return isfinite(*out) ? GW_OK : gw_scan_fail(s, "a finite number");
}

gw_status gw_scan_skip(gw_scanner *s)
{
    bool in_string = false;
    for (size_t depth = 0; s->at < s->text.size; s->at++) {
        char c = s->text.data[s->at];
        if (in_string && c == '\\' && s->at + 1 < s->text.size)
            s->at++;
        else if (c == '"')
            in_string = !in_string;
        else if (in_string)
            continue;
        else if (depth == 0 && (c == ',' || c == ']' || c == '}'))
            return GW_OK;
        else if (c == '[' || c == '{')
            depth++;
        else if (c == ']' || c == '}')
            depth--;
    }
    return gw_scan_fail(s, "a value");
}
