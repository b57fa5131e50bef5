/* utf8proc 2.8 knows Unicode 15. The tables say how the versions in unicode.h differ from it; a test sweeps every code
 * point against the reference. */
#include "text/unicode.h"

#include <utf8proc.h>

typedef struct range {
    int32_t first, last;
} range;

/* These cover the marks, punctuation, format characters and decomposable characters that came after Unicode 9, and no
 * older one. */
static const range after_unicode_9[] = {
    {0x0558, 0x0558},   {0x058B, 0x058C},   {0x05C8, 0x05C9},   {0x061D, 0x061D},   {0x07FD, 0x07FD},
    {0x0890, 0x08D3},   {0x09FD, 0x09FE},   {0x0A76, 0x0A76},   {0x0AFA, 0x0AFF},   {0x0B53, 0x0B55},
    {0x0C04, 0x0C3C},   {0x0C77, 0x0C77},   {0x0C84, 0x0C84},   {0x0CF3, 0x0D00},   {0x0D3B, 0x0D3C},
    {0x0D81, 0x0D81},   {0x0EBA, 0x0EBA},   {0x0ECE, 0x0ECE},   {0x1715, 0x1715},   {0x180F, 0x180F},
    {0x1ABF, 0x1AF0},   {0x1B4E, 0x1B4F},   {0x1B7D, 0x1B7F},   {0x1CF7, 0x1CF7},   {0x1DF6, 0x1DFA},
    {0x209D, 0x209F},   {0x2E45, 0x2E63},   {0x32FF, 0x32FF},   {0xA7F1, 0xA7F4},   {0xA82C, 0xA82C},
    {0xA8FF, 0xA8FF},   {0xAB69, 0xAB69},   {0x105C9, 0x107BF}, {0x10D24, 0x10F89}, {0x11070, 0x11074},
    {0x110C2, 0x110CD}, {0x11145, 0x11146}, {0x111CE, 0x111CF}, {0x11241, 0x11241}, {0x1133B, 0x1133B},
    {0x11383, 0x113E2}, {0x1145A, 0x1145A}, {0x1145E, 0x1145E}, {0x116B9, 0x116B9}, {0x1182C, 0x11BE1},
    {0x11D31, 0x11FFF}, {0x12FF1, 0x1612F}, {0x16D68, 0x16F4F}, {0x16F7F, 0x16F87}, {0x16FE2, 0x1B126},
    {0x1CCD6, 0x1D128}, {0x1D250, 0x1D281}, {0x1D6A6, 0x1D6A6}, {0x1DF95, 0x1DFFF}, {0x1E030, 0x1E6F5},
    {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9}};

/* Likewise the nonspacing marks, punctuation and format characters that Unicode 9 added. */
static const range new_in_unicode_9[] = {{0x08D4, 0x08E2},   {0x1DFB, 0x1DFB},   {0x2E43, 0x2E44},   {0xA8C5, 0xA8C5},
                                         {0x1123E, 0x1123E}, {0x11438, 0x1145D}, {0x11660, 0x1166C}, {0x11C30, 0x11CB6},
                                         {0x1E000, 0x1E02A}, {0x1E944, 0x1E95F}};

static const range letters_to_unicode_16[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D4A, 0x10D65},
    {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0},
    {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C}, {0x18CFF, 0x18CFF}, {0x1E5D0, 0x1E5ED},
    {0x1E5F0, 0x1E5F0}, {0x2EBF0, 0x2EE5D}};

static const range digits_of_unicode_16[] = {{0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9},
                                             {0x16130, 0x16139}, {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9},
                                             {0x1E5F1, 0x1E5FA}};

static const range marks_of_unicode_16[] = {
    {0x0897, 0x0897},   {0x10D69, 0x10D6D}, {0x10EFC, 0x10EFC}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113CA}, {0x113CC, 0x113D0}, {0x113D2, 0x113D2}, {0x113E1, 0x113E2},
    {0x11F5A, 0x11F5A}, {0x1611E, 0x1612F}, {0x1E5EE, 0x1E5EF}};

static const range numbers_of_unicode_17[] = {{0x11DE0, 0x11DE9}, {0x16FF4, 0x16FF6}};

static const range marks_of_unicode_17[] = {{0x1ACF, 0x1ADD},   {0x1AE0, 0x1AEB},   {0x10EFA, 0x10EFB},
                                            {0x11B60, 0x11B67}, {0x1E6E3, 0x1E6E3}, {0x1E6E6, 0x1E6E6},
                                            {0x1E6EE, 0x1E6EF}, {0x1E6F5, 0x1E6F5}};

static const struct {
    int32_t first, last, first_lowered;
} capitals_to_unicode_17[] = {{0x1C89, 0x1C89, 0x1C8A},   {0xA7CB, 0xA7CB, 0x0264}, {0xA7CC, 0xA7CC, 0xA7CD},
                              {0xA7CE, 0xA7CE, 0xA7CF},   {0xA7D2, 0xA7D2, 0xA7D3}, {0xA7D4, 0xA7D4, 0xA7D5},
                              {0xA7DA, 0xA7DA, 0xA7DB},   {0xA7DC, 0xA7DC, 0x019B}, {0x10D50, 0x10D65, 0x10D70},
                              {0x16EA0, 0x16EB8, 0x16EBB}};

static const range reserved_for_controls[] = {{0x2065, 0x2065}, {0xFFF0, 0xFFF8}, {0xE0000, 0xE0FFF}};

/* Circled and squared letters: symbols by category, but alphabetic and cased. */
static const range enclosed_letters[] = {{0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};

static bool in_ranges(int32_t c, const range *ranges, size_t count)
{
    if (c < ranges[0].first)
        return false;
    while (count > 1) {
        size_t half = count / 2;
        ranges += ranges[half].first <= c ? half : 0;
        count -= half;
    }
    return c <= ranges->last;
}

#define IN(c, ranges) in_ranges((c), (ranges), GW_COUNT(ranges))

/* Sets of general categories. */
#define CATEGORY(name) (1U << UTF8PROC_CATEGORY_##name)
enum {
    CASED_LETTERS = CATEGORY(LU) | CATEGORY(LL) | CATEGORY(LT),
    LETTERS = CASED_LETTERS | CATEGORY(LM) | CATEGORY(LO),
    MARKS = CATEGORY(MN) | CATEGORY(MC) | CATEGORY(ME),
    NUMBERS = CATEGORY(ND) | CATEGORY(NL) | CATEGORY(NO),
    PUNCTUATION =
        CATEGORY(PC) | CATEGORY(PD) | CATEGORY(PS) | CATEGORY(PE) | CATEGORY(PI) | CATEGORY(PF) | CATEGORY(PO),
};

static unsigned category(int32_t c)
{
    return 1U << utf8proc_category(c);
}

static unsigned category_in_16(int32_t c)
{
    unsigned known = category(c);
    if (known != CATEGORY(CN))
        return known;
    if (IN(c, letters_to_unicode_16))
        return CATEGORY(LO);
    if (IN(c, digits_of_unicode_16))
        return CATEGORY(ND);
    return IN(c, marks_of_unicode_16) ? CATEGORY(MN) : known;
}

/* Undoes the changes of category since Unicode 9. */
static unsigned former_category(int32_t c)
{
    switch (c) {
    case 0x166D:
    case 0x111C9:
        return CATEGORY(PO);
    case 0x1734:
    case 0x1171E:
        return CATEGORY(MN);
    case 0x1CF2:
    case 0x1CF3:
    case 0xA9BD:
        return CATEGORY(MC);
    default:
        return category(c);
    }
}

static bool in_unicode_9(int32_t c, unsigned categories)
{
    return (former_category(c) & categories) && !IN(c, after_unicode_9);
}

static bool in_unicode_8(int32_t c, unsigned categories)
{
    /* Two Mongolian letters became marks in Unicode 9. */
    return in_unicode_9(c, categories) && !IN(c, new_in_unicode_9) && c != 0x1885 && c != 0x1886;
}

bool gw_is_control(int32_t c)
{
    return in_unicode_8(c, CATEGORY(CC) | CATEGORY(CF) | CATEGORY(CO));
}

bool gw_is_nonspacing_mark(int32_t c)
{
    return in_unicode_8(c, CATEGORY(MN));
}

bool gw_is_punctuation(int32_t c)
{
    if (c < 0x7F)
        return c > ' ' && !(category(c) & (LETTERS | NUMBERS));
    return in_unicode_8(c, PUNCTUATION);
}

bool gw_is_mark(int32_t c)
{
    return in_unicode_9(c, MARKS);
}

bool gw_postdates_normal_forms(int32_t c)
{
    return IN(c, after_unicode_9);
}

bool gw_is_letter(int32_t c)
{
    return category_in_16(c) & LETTERS;
}

bool gw_is_number(int32_t c)
{
    return category_in_16(c) & NUMBERS;
}

bool gw_is_word_char(int32_t c)
{
    enum { NON_JOINER = 0x200C, JOINER = 0x200D };
    return (category_in_16(c) & (LETTERS | MARKS | CATEGORY(ND) | CATEGORY(NL) | CATEGORY(PC))) || c == NON_JOINER ||
           c == JOINER || IN(c, enclosed_letters);
}

bool gw_is_numeric(int32_t c)
{
    return gw_is_number(c) || IN(c, numbers_of_unicode_17);
}

bool gw_is_space(int32_t c)
{
    if (c < 0x1680)
        return c == ' ' || (c >= '\t' && c <= '\r') || c == 0x85 || c == 0xA0;
    return c <= 0x3000 && (category(c) & (CATEGORY(ZS) | CATEGORY(ZL) | CATEGORY(ZP)));
}

void gw_add_lowercase(int32_t c, gw_bytes *out)
{
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    int32_t lowered = utf8proc_tolower(c);
    if (category(c) == CATEGORY(CN))
        for (size_t i = 0; i < GW_COUNT(capitals_to_unicode_17); i++)
            if (c >= capitals_to_unicode_17[i].first && c <= capitals_to_unicode_17[i].last)
                lowered = capitals_to_unicode_17[i].first_lowered + c - capitals_to_unicode_17[i].first;
    gw_bytes_add_char(out, lowered);
    if (c == DOTTED_CAPITAL_I)
        gw_bytes_add_char(out, DOT_ABOVE);
}

/* For a character that utf8proc does not know, one that joins clusters in the same way. */
static int32_t grapheme_stand_in(int32_t c)
{
    enum { CONTROL = 0x01, MARK = 0x301, PREFIX = 0x600, TULU_TIGALARI_REPHA = 0x113D1 };
    if (category(c) != CATEGORY(CN))
        return c;
    if (IN(c, marks_of_unicode_16) || IN(c, marks_of_unicode_17))
        return MARK;
    return IN(c, reserved_for_controls) ? CONTROL : c == TULU_TIGALARI_REPHA ? PREFIX : c;
}

size_t gw_grapheme_end(gw_span text, size_t at)
{
    int32_t previous = -1, state = 0;
    for (size_t next = at; at < text.size; at = next) {
        int32_t c = grapheme_stand_in(gw_next_char(text, &next));
        if (previous >= 0 && utf8proc_grapheme_break_stateful(previous, c, &state))
            break;
        previous = c;
    }
    return at;
}

void gw_lower_text(gw_span text, gw_bytes *out)
{
    for (size_t at = 0; at < text.size;) {
        int32_t c = gw_next_char(text, &at);
        if (c < 0x80)
            gw_bytes_add_byte(out, (unsigned)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c));
        else
            gw_add_lowercase(c, out);
    }
}

size_t gw_skip_spaces(gw_span text, size_t at)
{
    for (size_t next = at; at < text.size && gw_is_space(gw_next_char(text, &next));)
        at = next;
    return at;
}

size_t gw_skip_spaces_back(gw_span text, size_t at)
{
    for (size_t next = at; at > 0 && gw_is_space(gw_previous_char(text, &next));)
        at = next;
    return at;
}
