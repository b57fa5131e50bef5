#include "base/memory.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, ARENA_CHUNK_BYTES = 64 * 1024 };

static bool total_bytes(size_t count, size_t size, size_t *bytes)
{
    if (__builtin_mul_overflow(count, size, bytes) || *bytes > PTRDIFF_MAX / 2)
        return false;
    /* NULL must mean failure, also for an empty block. */
    if (*bytes == 0)
        *bytes = 1;
    return true;
}

void *gw_alloc(size_t count, size_t size)
{
    size_t bytes;
    return total_bytes(count, size, &bytes) ? calloc(1, bytes) : NULL;
}

void *gw_alloc_aligned(size_t bytes)
{
    void *block;
    return total_bytes(bytes, 1, &bytes) && posix_memalign(&block, CACHE_LINE, bytes) == 0 ? block : NULL;
}

void *gw_realloc(void *block, size_t count, size_t size)
{
    size_t bytes;
    return total_bytes(count, size, &bytes) ? realloc(block, bytes) : NULL;
}

char *gw_strdup(const char *text)
{
    size_t bytes = strlen(text) + 1;
    char *copy = gw_alloc(bytes, 1);
    return copy ? memcpy(copy, text, bytes) : NULL;
}

void gw_free(void *block)
{
    free(block);
}

bool gw_reserve(void *items, size_t *capacity, size_t count, size_t item_size)
{
    if (count <= *capacity)
        return true;
    size_t grown_capacity = *capacity + *capacity / 2 + 16;
    if (grown_capacity < count)
        grown_capacity = count;
    void *block;
    memcpy((void *)&block, items, sizeof block);
    block = gw_realloc(block, grown_capacity, item_size);
    if (!block)
        return false;
    memcpy(items, (void *)&block, sizeof block);
    *capacity = grown_capacity;
    return true;
}

struct gw_arena_chunk {
    struct gw_arena_chunk *older;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

void *gw_arena_alloc(gw_arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (!total_bytes(count, size, &bytes))
        return NULL;
    bytes = (size_t)gw_round_up((int64_t)bytes, alignof(max_align_t));
    struct gw_arena_chunk *chunk = arena->newest;
    if (!chunk || chunk->capacity - chunk->used < bytes) {
        size_t capacity = bytes > ARENA_CHUNK_BYTES ? bytes : ARENA_CHUNK_BYTES;
        chunk = gw_alloc(1, sizeof *chunk + capacity);
        if (!chunk)
            return NULL;
        chunk->older = arena->newest;
        chunk->capacity = capacity;
        arena->newest = chunk;
    }
    chunk->used += bytes;
    return chunk->bytes + chunk->used - bytes;
}

char *gw_arena_copy(gw_arena *arena, const char *text, size_t length)
{
    char *copy = gw_arena_alloc(arena, length + 1, 1);
    return copy && length ? memcpy(copy, text, length) : copy;
}

void gw_arena_release(gw_arena *arena)
{
    while (arena->newest) {
        struct gw_arena_chunk *older = arena->newest->older;
        gw_free(arena->newest);
        arena->newest = older;
    }
}
