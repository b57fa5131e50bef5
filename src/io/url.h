/* Addresses on the hub. */
#pragma once

#include "base/common.h"

enum { GW_ORIGIN_BYTES = 300 };

/* Release it with gw_free(). NULL if memory ran out. */
char *gw_url_of_file(const char *model, const char *revision, const char *name);

/* "scheme://host:port", which leaves out any password. False unless the address is http or https. */
bool gw_url_origin(const char *url, char origin[GW_ORIGIN_BYTES]);
