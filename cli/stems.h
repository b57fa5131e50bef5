/* Names in --output-dir: one for each input, and no two alike in any letter case. */
#pragma once

#include "base/memory.h"
#include "options.h"

/* For a/talk.mp3, the first of "talk", "talk.mp3", "a-talk.mp3" and "a-talk.mp3-7" (its place) that no other input
 * would have. NULL if memory ran out. */
const char **distinct_stems(const string_list *paths, gw_arena *arena);
