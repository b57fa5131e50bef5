/* Copies of segments, with all that they point to. A zeroed list is empty. */
#pragma once

#include "base/memory.h"
#include "base/status.h"

#include <godwit/transcribe.h>

typedef struct gw_segment_list {
    gw_arena memory;
    gw_segment *items;
    size_t count, capacity;
} gw_segment_list;

/* The segment's texts need no closing NUL; the copies have one. */
gw_status gw_segment_list_add(gw_segment_list *list, const gw_segment *segment, gw_error *err);
void gw_segment_list_release(gw_segment_list *list);
