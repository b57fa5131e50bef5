/* Requests to the hub. The token goes to the endpoint's own scheme, host and port and nowhere else, and no message
 * holds it or a whole address, which may be signed. */
#pragma once

#include "base/status.h"

#include <godwit/hub.h>

typedef struct gw_http gw_http;

enum { GW_HEADER_BYTES = 136 };

/* Strings are empty and numbers -1 where the hub did not say. */
typedef struct gw_reply {
    long status;
    char commit[GW_HEADER_BYTES], etag[GW_HEADER_BYTES], error_code[GW_HEADER_BYTES];
    int64_t size;
} gw_reply;

/* Takes the bytes of a file at their offsets: in order, but from 0 again if the server cannot resume. */
typedef gw_status (*gw_sink_fn)(void *user, int64_t offset, const char *bytes, size_t size, gw_error *err);

/* `desc` must outlive the client. */
gw_status gw_http_open(const gw_hub_desc *desc, gw_http **out, gw_error *err);
void gw_http_close(gw_http *http);

/* Both follow redirects and retry what may pass. A 404 is a reply to the first, and a failure of the second. */
gw_status gw_http_head(gw_http *http, const char *url, gw_reply *reply, gw_error *err);
gw_status gw_http_get(gw_http *http, const char *url, int64_t from, int64_t size, gw_sink_fn sink, void *user,
                      gw_error *err);

/* Whether the latest failure was the network's or the server's, rather than a refusal. */
bool gw_http_unreachable(const gw_http *http);
