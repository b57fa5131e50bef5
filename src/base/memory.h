/* Host memory. Every allocation of the library goes through here, and each returns NULL on failure or overflow. */
#pragma once

#include "base/common.h"

GW_BEGIN_C

void *gw_alloc(size_t count, size_t size); /* zeroed */
void *gw_alloc_aligned(size_t bytes);      /* on a cache line; not zeroed */
void *gw_realloc(void *block, size_t count, size_t size);
char *gw_strdup(const char *text);
void gw_free(void *block);

/* Grows the array at *items, geometrically, to hold `count` items. On failure it is left as it was. */
bool gw_reserve(void *items, size_t *capacity, size_t count, size_t item_size);

/* Many small blocks with one lifetime. A zeroed arena is empty. */
typedef struct gw_arena {
    struct gw_arena_chunk *newest;
} gw_arena;

void *gw_arena_alloc(gw_arena *arena, size_t count, size_t size);      /* zeroed */
char *gw_arena_copy(gw_arena *arena, const char *text, size_t length); /* adds the closing NUL */
void gw_arena_release(gw_arena *arena);

GW_END_C
