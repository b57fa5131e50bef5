#include "io/url.h"

#include "base/memory.h"
#include "io/environment.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>

static char *append_escaped(char *end, const char *text, bool keep_slashes)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~";
    for (; *text; text++) {
        if (strchr(plain, *text) || (*text == '/' && keep_slashes))
            *end++ = *text;
        else
            end += snprintf(end, 4, "%%%02X", (unsigned char)*text);
    }
    return end;
}

char *gw_url_of_file(const char *model, const char *revision, const char *name)
{
    const char *endpoint = gw_hub_endpoint();
    char *url = gw_alloc(strlen(endpoint) + 3 * (strlen(model) + strlen(revision) + strlen(name)) + 16, 1);
    if (!url)
        return NULL;
    char *end = stpcpy(url, endpoint);
    while (end > url && end[-1] == '/')
        end--;
    end = append_escaped(stpcpy(end, "/"), model, true);
    end = append_escaped(stpcpy(end, "/resolve/"), revision, false);
    *append_escaped(stpcpy(end, "/"), name, true) = '\0';
    return url;
}

bool gw_url_origin(const char *url, char origin[GW_ORIGIN_BYTES])
{
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    bool sound = parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
                 !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) && !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
                 !curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
                 (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0) &&
                 snprintf(origin, GW_ORIGIN_BYTES, "%s://%s:%s", scheme, host, port) < GW_ORIGIN_BYTES;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return sound;
}
