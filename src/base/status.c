#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *gw_version(void)
{
    return GW_VERSION;
}

/* The length of the well-formed character at `text`, or 0. */
static int utf8_length(const unsigned char *text)
{
    unsigned lead = text[0];
    if (lead < 0x80)
        return 1;
    if (lead < 0xC2 || lead > 0xF4)
        return 0;
    unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (text[1] < lowest || text[1] > highest)
        return 0;
    int length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    for (int i = 2; i < length; i++)
        if ((text[i] & 0xC0) != 0x80)
            return 0;
    return length;
}

/* Reasons quote file names and contents, and may be cut in the middle of a character. */
static void mend_utf8(char *text)
{
    while (*text) {
        int length = utf8_length((const unsigned char *)text);
        if (length == 0)
            *text = '?';
        text += length ? length : 1;
    }
}

void gw_error_set(gw_error *err, const char *format, ...)
{
    if (!err)
        return;
    /* An argument may be the old reason itself. */
    gw_error fresh;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(fresh.reason, sizeof fresh.reason, format, arguments);
    va_end(arguments);
    mend_utf8(fresh.reason);
    memcpy(err->reason, fresh.reason, strlen(fresh.reason) + 1);
}

void gw_error_prefix(gw_error *err, const char *format, ...)
{
    if (!err)
        return;
    /* Half of the room, so that a long path cannot push the cause out. */
    char context[sizeof err->reason / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    gw_error_set(err, "%s: %s", context, err->reason);
}

gw_status gw_desc_read(void *defaults, size_t size, const void *callers, const char *type_name, gw_error *err)
{
    enum { LARGEST_PLAUSIBLE_SIZE = 4096 };
    if (!callers)
        return GW_OK;
    size_t callers_size;
    memcpy(&callers_size, callers, sizeof callers_size);
    if (callers_size < sizeof(size_t) || callers_size > LARGEST_PLAUSIBLE_SIZE)
        return GW_FAIL(err, GW_INVALID, "%s has size %zu: start it with %s_init()", type_name, callers_size, type_name);
    for (size_t i = size; i < callers_size; i++)
        if (((const char *)callers)[i] != 0)
            return GW_FAIL(err, GW_UNSUPPORTED, "%s sets fields that Godwit %s does not have: upgrade the library",
                           type_name, GW_VERSION);
    memcpy(defaults, callers, callers_size < size ? callers_size : size);
    memcpy(defaults, &size, sizeof size);
    return GW_OK;
}

void gw_desc_write(void *callers, size_t callers_size, const void *ours, size_t size)
{
    if (!callers || callers_size < sizeof(size_t))
        return;
    memset(callers, 0, callers_size);
    memcpy(callers, ours, callers_size < size ? callers_size : size);
    memcpy(callers, &callers_size, sizeof callers_size);
}
