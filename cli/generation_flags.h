/* Flags that are transformers' generation options, with dashes for underscores. The library knows their values. */
#pragma once

#include "options.h"

enum { GENERATION_FLAG_BYTES = 32 };

/* "--num-beams"; false past the last. */
bool generation_flag_name(int32_t index, char name[GENERATION_FLAG_BYTES]);

/* If **cursor is such a flag, sets *taken and leaves *cursor on the last argument used. */
gw_status generation_flag_parse(options *opts, char ***cursor, bool *taken, gw_error *err);

/* Whether the user gave this option, named with underscores. */
bool generation_flag_given(const options *opts, const char *option);
