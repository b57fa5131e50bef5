#include "subtitles/lines.h"

#include "text/unicode.h"

#include <math.h>

int64_t gw_milliseconds(double seconds)
{
    return llround(seconds * 1000);
}

/* Adds `raw` to l->text, and returns where. `space` says that one is owed before the next character. */
static gw_range add_clean(gw_lines *l, gw_span raw, bool *space)
{
    gw_bytes_clear(&l->scratch);
    gw_bytes_add_mended(&l->scratch, raw);
    l->text.failed |= l->scratch.failed;
    const gw_span valid = gw_bytes_span(&l->scratch);
    size_t begin = SIZE_MAX;
    for (size_t at = 0; at < valid.size;) {
        const int32_t c = gw_next_char(valid, &at);
        if (gw_is_space(c) || c < 0x20 || (c >= 0x7F && c < 0xA0)) {
            *space = l->text.size > 0;
            continue;
        }
        if (*space)
            gw_bytes_add_byte(&l->text, ' ');
        *space = false;
        begin = begin == SIZE_MAX ? l->text.size : begin;
        gw_bytes_add_char(&l->text, c);
    }
    return (gw_range){begin == SIZE_MAX ? l->text.size : begin, l->text.size};
}

static void add_word(gw_lines *l, gw_range range, double start, double end)
{
    if (!gw_reserve((void *)&l->words, &l->word_capacity, l->word_count + 1, sizeof *l->words))
        l->text.failed = true;
    else if (range.end > range.begin)
        l->words[l->word_count++] = (gw_timed_range){range, gw_milliseconds(start), gw_milliseconds(end)};
}

static bool words_spell_text(const gw_segment *segment)
{
    gw_span rest = {segment->text, segment->text_size};
    for (size_t i = 0; i < segment->word_count; i++) {
        const gw_span word = {segment->words[i].text, segment->words[i].text_size};
        if (!gw_starts_with(rest, word))
            return false;
        rest = gw_slice(rest, word.size, rest.size);
    }
    return rest.size == 0;
}

void gw_lines_set(gw_lines *l, const gw_segment *segment)
{
    bool space = false;
    l->text.size = l->word_count = l->count = 0;
    l->has_words = segment->word_count > 0 && words_spell_text(segment);
    if (!l->has_words)
        add_word(l, add_clean(l, (gw_span){segment->text, segment->text_size}, &space), segment->start, segment->end);
    for (size_t i = 0; l->has_words && i < segment->word_count; i++) {
        const gw_word *word = &segment->words[i];
        add_word(l, add_clean(l, (gw_span){word->text, word->text_size}, &space), word->start, word->end);
    }
}

/* Thai and Lao, Tibetan and Myanmar, Khmer, Chinese and Japanese. */
static bool is_written_without_spaces(int32_t c)
{
    static const int32_t blocks[][2] = {{0x0E00, 0x109F}, {0x1780, 0x17FF}, {0x2E80, 0x312F},  {0x3190, 0x9FFF},
                                        {0xF900, 0xFAFF}, {0xFF00, 0xFF9F}, {0x20000, 0x3FFFF}};
    for (size_t i = 0; i < GW_COUNT(blocks); i++)
        if (c >= blocks[i][0] && c <= blocks[i][1])
            return true;
    return false;
}

static bool opens_bracket(int32_t c)
{
    static const int32_t brackets[] = {'(',    '[',    0x2018, 0x201C, 0x3008, 0x300A,
                                       0x300C, 0x300E, 0x3010, 0x3014, 0xFF08};
    for (size_t i = 0; i < GW_COUNT(brackets); i++)
        if (c == brackets[i])
            return true;
    return false;
}

/* The next place after `at` where a line may end. */
static size_t word_end(gw_span text, size_t at)
{
    while ((at = gw_grapheme_end(text, at)) < text.size && text.data[at] != ' ') {
        size_t back = at, forth = at;
        const int32_t before = gw_previous_char(text, &back), after = gw_next_char(text, &forth);
        if ((is_written_without_spaces(before) || is_written_without_spaces(after)) && !opens_bracket(before) &&
            (opens_bracket(after) || !gw_is_punctuation(after)))
            break;
    }
    return at;
}

static int64_t characters(gw_span text, size_t begin, size_t end)
{
    int64_t count = 0;
    for (size_t at = begin; at < end; at++)
        count += !gw_utf8_continues(text.data[at]);
    return count;
}

static void fill_lines(gw_lines *l, int64_t width, int64_t most_words)
{
    const gw_span text = gw_bytes_span(&l->text);
    int64_t used = 0, words = 0;
    l->count = 0;
    for (size_t at = 0; at < text.size;) {
        const size_t begin = at + (text.data[at] == ' '), end = word_end(text, begin);
        used += characters(text, at, end);
        if (l->count == 0 || used > width || ++words > most_words) {
            if (!gw_reserve((void *)&l->lines, &l->capacity, l->count + 1, sizeof *l->lines)) {
                l->text.failed = true;
                return;
            }
            l->lines[l->count++].begin = begin;
            used = characters(text, begin, end);
            words = 1;
        }
        l->lines[l->count - 1].end = at = end;
    }
}

void gw_lines_break(gw_lines *l, const gw_subtitles_desc *desc, bool even)
{
    const int64_t most_words = desc->max_words_per_line ? desc->max_words_per_line : INT64_MAX;
    int64_t width = desc->max_line_width ? desc->max_line_width : INT64_MAX;
    fill_lines(l, width, most_words);
    const size_t count = l->count;
    if (!even || !desc->max_line_width || count < 2)
        return;
    /* The least width that needs no more lines. */
    for (int64_t too_narrow = 0; width - too_narrow > 1;) {
        const int64_t middle = (too_narrow + width) / 2;
        fill_lines(l, middle, most_words);
        *(l->count > count ? &too_narrow : &width) = middle;
    }
    fill_lines(l, width, most_words);
}

/* Within a range, time passes evenly over its bytes. */
static int64_t time_in(const gw_timed_range *word, size_t offset)
{
    const double passed = (double)(offset - word->range.begin) / (double)(word->range.end - word->range.begin);
    return word->start + llround(passed * (double)(word->end - word->start));
}

int64_t gw_lines_start(const gw_lines *l, size_t offset)
{
    const gw_timed_range *word = l->words;
    while (word->range.end <= offset)
        word++;
    return time_in(word, offset);
}

int64_t gw_lines_end(const gw_lines *l, size_t offset)
{
    const gw_timed_range *word = l->words;
    while (word->range.end < offset)
        word++;
    return time_in(word, offset);
}

void gw_lines_release(gw_lines *l)
{
    gw_free(l->text.data);
    gw_free(l->scratch.data);
    gw_free(l->words);
    gw_free(l->lines);
}
