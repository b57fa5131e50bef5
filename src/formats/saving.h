/* Where files are kept between runs, and how they are replaced. */
#pragma once

#include "formats/file.h"

/* Expands a leading ~, as no shell does in a Dockerfile or a service file. */
gw_status gw_path_expand(const char *path, gw_path *out, gw_error *err);

/* $XDG_CACHE_HOME, or ~/.cache. */
gw_status gw_cache_home(gw_path *out, gw_error *err);

/* Makes the folders above a path. On failure errno has the cause, and *failed the folder. */
bool gw_make_parents(const gw_path *path, gw_path *failed);

/* A turn at changing a file. Readers see the old bytes or the new; other writers wait until it ends. */
typedef struct gw_replacement {
    gw_path target, temporary;
    int descriptor;
    bool committed;
} gw_replacement;

/* Unless it fails, call gw_replacement_end(). */
gw_status gw_replacement_begin(const char *path, gw_replacement *out, gw_error *err);
gw_status gw_replacement_commit(gw_replacement *replacement, const char *bytes, size_t size, gw_error *err);
void gw_replacement_end(gw_replacement *replacement);
