#include "stems.h"

#include "console.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { BARE, WITH_EXTENSION, WITH_FOLDER, NUMBERED };

typedef struct candidate {
    const char *stem;
    size_t input;
    int level;
} candidate;

/* The start of the part of a path that ends at `end`. */
static const char *part_before(const char *path, const char *end)
{
    while (end > path && end[-1] != '/')
        end--;
    return end;
}

static const char *stem_at(const char *path, size_t input, int level, gw_arena *arena)
{
    /* Room is left for a number and ".partial.jsonl". */
    enum { LONGEST = NAME_MAX - 40 };
    path = strcmp(path, "-") == 0 ? "stdin" : path;
    const char *name = part_before(path, path + strlen(path)), *dot = strrchr(name, '.');
    const char *start = level >= WITH_FOLDER && name > path ? part_before(path, name - 1) : name;
    start += start < name ? strspn(start, "./") : 0;
    size_t length = level == BARE && dot && dot > name ? (size_t)(dot - name) : strlen(start);
    while (length > LONGEST || ((unsigned char)start[length] & 0xC0) == 0x80)
        if (--length == 0)
            break;
    char stem[NAME_MAX + 1];
    (void)snprintf(stem, sizeof stem, "%.*s", (int)length, start);
    if (level >= NUMBERED)
        (void)snprintf(stem + length, sizeof stem - length, "-%zu", input + 1);
    for (char *slash = stem; (slash = strchr(slash, '/'));)
        *slash = '-';
    return gw_arena_copy(arena, stem, strlen(stem));
}

static int compare_stems(const void *left, const void *right)
{
    return strcasecmp(((const candidate *)left)->stem, ((const candidate *)right)->stem);
}

/* Moves each input that shares its stem one level on. Numbered stems all differ, so this comes to an end. */
static bool separate(candidate *all, size_t count)
{
    bool clashed = false;
    qsort(all, count, sizeof *all, compare_stems);
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && compare_stems(&all[first], &all[end]) == 0;)
            end++;
        for (size_t i = first; end - first > 1 && i < end; i++) {
            all[i].level++;
            all[i].stem = NULL;
            clashed = true;
        }
    }
    return clashed;
}

const char **distinct_stems(const string_list *paths, gw_arena *arena)
{
    candidate *all = gw_arena_alloc(arena, paths->count, sizeof *all);
    const char **stems = (const char **)gw_arena_alloc(arena, paths->count, sizeof *stems);
    if (!all || !stems)
        return NULL;
    for (size_t i = 0; i < paths->count; i++)
        all[i].input = i;
    do {
        for (candidate *c = all; c < all + paths->count; c++) {
            if (!c->stem)
                c->stem = stems[c->input] = stem_at(paths->items[c->input], c->input, c->level, arena);
            if (!c->stem)
                return NULL;
        }
    } while (separate(all, paths->count));

    size_t renamed = 0, example = SIZE_MAX;
    for (const candidate *c = all; c < all + paths->count; c++)
        if (c->level > BARE) {
            renamed++;
            example = c->input < example ? c->input : example;
        }
    if (renamed)
        console_warn("%zu files would share output names, so they get longer ones, such as %s.* for %s", renamed,
                     stems[example], paths->items[example]);
    return stems;
}
