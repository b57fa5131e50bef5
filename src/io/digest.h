/* The checksums by which the hub names a file: SHA-256 for a large one, and Git's SHA-1 of a blob for the rest. */
#pragma once

#include "base/common.h"

enum { GW_SHA1_DIGITS = 40, GW_SHA256_DIGITS = 64 };

typedef struct gw_digest {
    size_t digits; /* tells the two apart */
    uint32_t state[8];
    uint64_t size;
    unsigned char block[64];
} gw_digest;

bool gw_is_hex(const char *text, size_t digits);

/* Starts the kind of checksum that `expected` is, for a file of `size` bytes. False if it is neither. */
bool gw_digest_start(gw_digest *digest, const char *expected, int64_t size);
void gw_digest_add(gw_digest *digest, const void *bytes, size_t size);
/* Ends the digest. */
bool gw_digest_matches(gw_digest *digest, const char *expected);
