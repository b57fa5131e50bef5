#include "encoding.h"

#include "utf8.h"

#include <string.h>

#define SIGNATURE(bytes) bytes, sizeof(bytes) - 1

static const struct {
    const char *signature;
    size_t size;
    const char *problem;
} not_text[] = {
    {SIGNATURE("\xFF\xFE\0\0"), "the file is UTF-32: save it as UTF-8"},
    {SIGNATURE("\0\0\xFE\xFF"), "the file is UTF-32: save it as UTF-8"},
    {SIGNATURE("\x1F\x8B"), "the file is compressed with gzip: unpack it, or pipe it through zcat"},
    {SIGNATURE("\x28\xB5\x2F\xFD"), "the file is compressed with zstd: unpack it, or pipe it through zstdcat"},
    {SIGNATURE("\xFD\x37zXZ"), "the file is compressed with xz: unpack it, or pipe it through xzcat"},
    {SIGNATURE("PK\x03\x04"), "the file is a zip archive or an Office document: export it as CSV or text"},
    {SIGNATURE("\xD0\xCF\x11\xE0"), "the file is an Office document: export it as CSV or text"},
    {SIGNATURE("%PDF-"), "the file is a PDF: extract its text first"},
    {SIGNATURE("{\\rtf1"), "the file is rich text (RTF): save it as plain text"},
    {SIGNATURE("PAR1\x15"), "the file is Parquet: export it as JSON Lines or CSV"},
    {SIGNATURE("\x93NUMPY"), "the file is a NumPy array, not text"},
};

static bool begins(const unsigned char *bytes, size_t size, const char *signature, size_t signature_size)
{
    return size >= signature_size && memcmp(bytes, signature, signature_size) == 0;
}

/* Without a mark, UTF-16 shows in the zero byte of its line ends, or failing those, of most of its characters. */
static bool looks_like_utf16(const unsigned char *bytes, size_t size, encoding order)
{
    enum { CUT_CHARACTER = 3 };
    size_t units = size / 2, latin = 0, line_ends = 0, line_end_bytes = 0;
    for (size_t i = 0; i < units; i++) {
        unsigned unit = utf16_unit(bytes + 2 * i, order);
        if (unit < '\t')
            return false;
        latin += unit <= 0xFF;
        line_ends += unit == '\n' || unit == '\r';
        line_end_bytes += (bytes[2 * i] == '\n') + (bytes[2 * i + 1] == '\n');
    }
    /* UTF-8 with a stray NUL beside a line end is still UTF-8, and its other line ends have none. */
    bool is_utf8 = utf8_valid_size((const char *)bytes, size) + CUT_CHARACTER >= size;
    return 2 * latin > units || (line_ends > 0 && (!is_utf8 || line_ends >= line_end_bytes));
}

gw_status encoding_detect(const unsigned char *bytes, size_t size, encoding *found, size_t *mark_size, gw_error *err)
{
    for (size_t i = 0; i < GW_COUNT(not_text); i++)
        if (begins(bytes, size, not_text[i].signature, not_text[i].size))
            return GW_FAIL(err, GW_BAD_FILE, "%s", not_text[i].problem);
    *found = UTF8;
    *mark_size = 0;
    if (begins(bytes, size, SIGNATURE("\xEF\xBB\xBF"))) {
        *mark_size = 3;
    } else if (begins(bytes, size, SIGNATURE("\xFF\xFE")) || begins(bytes, size, SIGNATURE("\xFE\xFF"))) {
        *found = bytes[0] == 0xFF ? UTF16_LITTLE : UTF16_BIG;
        *mark_size = 2;
    } else if (looks_like_utf16(bytes, size, UTF16_LITTLE)) {
        *found = UTF16_LITTLE;
    } else if (looks_like_utf16(bytes, size, UTF16_BIG)) {
        *found = UTF16_BIG;
    }
    return GW_OK;
}
