/* SHA-1 and SHA-256, after FIPS 180-4. */
#include "io/digest.h"

#include <stdio.h>
#include <string.h>

/* The fractions of the square roots of the first 8 primes, and of the cube roots of the first 64. */
static const uint32_t sha256_start[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
static const uint32_t sha256_rounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};
static const uint32_t sha1_start[5] = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0};
static const uint32_t sha1_rounds[4] = {0x5a827999, 0x6ed9eba1, 0x8f1bbcdc, 0xca62c1d6};

static uint32_t rotate_right(uint32_t x, int bits)
{
    return x >> bits | x << (32 - bits);
}

static uint32_t choose(uint32_t x, uint32_t y, uint32_t z)
{
    return (x & y) ^ (~x & z);
}

static uint32_t majority(uint32_t x, uint32_t y, uint32_t z)
{
    return (x & y) ^ (x & z) ^ (y & z);
}

static void load_words(uint32_t *words, const unsigned char *block)
{
    for (int i = 0; i < 16; i++, block += 4)
        words[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 | block[3];
}

static void sha1_block(uint32_t *state, const unsigned char *block)
{
    uint32_t w[80], a = state[0], b = state[1], c = state[2], d = state[3], e = state[4];
    load_words(w, block);
    for (int t = 0; t < 80; t++) {
        if (t >= 16)
            w[t] = rotate_right(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16], 31);
        uint32_t mixed = t < 20 ? choose(b, c, d) : t / 20 == 2 ? majority(b, c, d) : b ^ c ^ d;
        uint32_t next = rotate_right(a, 27) + mixed + e + sha1_rounds[t / 20] + w[t];
        e = d, d = c, c = rotate_right(b, 2), b = a, a = next;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d, state[4] += e;
}

static void sha256_block(uint32_t *state, const unsigned char *block)
{
    uint32_t w[64], a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    load_words(w, block);
#pragma GCC unroll 64
    for (int t = 0; t < 64; t++) {
        if (t >= 16)
            w[t] = w[t - 16] + (rotate_right(w[t - 15], 7) ^ rotate_right(w[t - 15], 18) ^ w[t - 15] >> 3) + w[t - 7] +
                   (rotate_right(w[t - 2], 17) ^ rotate_right(w[t - 2], 19) ^ w[t - 2] >> 10);
        uint32_t first = h + (rotate_right(e, 6) ^ rotate_right(e, 11) ^ rotate_right(e, 25)) + choose(e, f, g) +
                         sha256_rounds[t] + w[t];
        uint32_t second = (rotate_right(a, 2) ^ rotate_right(a, 13) ^ rotate_right(a, 22)) + majority(a, b, c);
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

bool gw_is_hex(const char *text, size_t digits)
{
    return strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool gw_digest_start(gw_digest *digest, const char *expected, int64_t size)
{
    *digest = (gw_digest){.digits = strlen(expected)};
    if (gw_is_hex(expected, GW_SHA256_DIGITS)) {
        memcpy(digest->state, sha256_start, sizeof sha256_start);
        return true;
    }
    memcpy(digest->state, sha1_start, sizeof sha1_start);
    char header[32];
    gw_digest_add(digest, header, (size_t)snprintf(header, sizeof header, "blob %lld", (long long)size) + 1);
    return gw_is_hex(expected, GW_SHA1_DIGITS);
}

void gw_digest_add(gw_digest *digest, const void *bytes, size_t size)
{
    for (const unsigned char *next = bytes; size > 0;) {
        size_t held = digest->size % sizeof digest->block, room = sizeof digest->block - held;
        size_t taken = size < room ? size : room;
        memcpy(digest->block + held, next, taken);
        if (taken == room)
            (digest->digits == GW_SHA256_DIGITS ? sha256_block : sha1_block)(digest->state, digest->block);
        digest->size += taken;
        next += taken;
        size -= taken;
    }
}

bool gw_digest_matches(gw_digest *digest, const char *expected)
{
    uint64_t bits = digest->size * 8;
    gw_digest_add(digest, "\x80", 1);
    while (digest->size % sizeof digest->block != sizeof digest->block - sizeof bits)
        gw_digest_add(digest, "", 1);
    for (int shift = 56; shift >= 0; shift -= 8)
        gw_digest_add(digest, &(unsigned char){(unsigned char)(bits >> shift)}, 1);
    char found[GW_SHA256_DIGITS + 1] = "";
    for (size_t i = 0; i < digest->digits / 8; i++)
        (void)snprintf(found + 8 * i, 9, "%08x", digest->state[i]);
    return strcmp(found, expected) == 0;
}
