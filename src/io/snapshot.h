/* Which files a model needs. One walk over them both judges a cached snapshot and fills it. */
#pragma once

#include "io/download.h"

enum { GW_HUB_NAME_BYTES = 512 };

/* Both are empty for a snapshot that is known to be complete. */
typedef struct gw_gaps {
    char missing[GW_HUB_NAME_BYTES];     /* the first needed file that is not there */
    char unconfirmed[GW_HUB_NAME_BYTES]; /* a list of files that a model need not have, and this one might */
} gw_gaps;

/* Uses no network. */
gw_status gw_snapshot_check(const gw_download *d, gw_gaps *gaps, gw_error *err);
gw_status gw_snapshot_fill(const gw_download *d, gw_error *err);
