/* Brings a model's files from the hub into the cache. Only the hub's /resolve/ route is used, which every mirror has.
 */
#pragma once

#include "io/cache.h"
#include "io/http.h"

typedef struct gw_download {
    const char *model;
    const gw_hub_desc *desc;
    gw_cache *cache;
    gw_http *http;
} gw_download;

/* Asks which commit the revision is now, and chooses it in the cache. */
gw_status gw_download_pin(const gw_download *d, gw_error *err);

/* Afterwards the file is whole in the snapshot, or marked as absent. */
gw_status gw_download_file(const gw_download *d, const char *name, bool *exists, gw_error *err);
