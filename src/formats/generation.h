/* The options of generation: those that a folder stores, those that a caller passes, and what they come to. */
#pragma once

#include "ops/searcher.h"

/* Reads generation_config.json or, without one, the same keys of config.json. An option that is not implemented fails
 * only in gw_generation_resolve(), so that a caller can turn it off. Release with gw_generation_options_destroy(). */
gw_status gw_generation_read(const char *dir, gw_generation_options **out, gw_error *err);

/* `passed` over `stored` over the defaults; either may be NULL. The settings' lists point into them. Without a seed,
 * each call takes a fresh one. */
gw_status gw_generation_resolve(const gw_generation_options *stored, const gw_generation_options *passed,
                                int32_t vocabulary, gw_search_settings *out, gw_error *err);
