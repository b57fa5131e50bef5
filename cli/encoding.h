/* What a file's first bytes say about it. */
#pragma once

#include "base/status.h"

typedef enum encoding { UTF8, UTF16_LITTLE, UTF16_BIG } encoding;

/* Refuses what is plainly not text. *mark_size is the size of the byte order mark, if there is one. */
gw_status encoding_detect(const unsigned char *bytes, size_t size, encoding *found, size_t *mark_size, gw_error *err);

static inline unsigned utf16_unit(const unsigned char *bytes, encoding order)
{
    return order == UTF16_LITTLE ? bytes[0] | (unsigned)bytes[1] << 8 : bytes[1] | (unsigned)bytes[0] << 8;
}
