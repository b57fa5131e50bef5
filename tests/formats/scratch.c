#include "scratch.h"

#include "base/memory.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

static gw_path dir, latest;

int scratch_create(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    return gw_path_join(root ? root : "/tmp", "godwit-test-XXXXXX", &dir, NULL) != GW_OK || !mkdtemp(dir.text);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

int scratch_remove(void **state)
{
    (void)state;
    return nftw(dir.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_dir(void)
{
    return dir.text;
}

const char *scratch_write(const char *name, const void *bytes, size_t size)
{
    assert_int_equal(gw_path_join(dir.text, name, &latest, NULL), GW_OK);
    FILE *file = fopen(latest.text, "wb");
    size_t written = file ? fwrite(bytes, 1, size, file) : 0;
    assert_true(file && fclose(file) == 0 && written == size);
    return latest.text;
}

const char *scratch_write_safetensors(const char *name, const char *header, const void *data, size_t data_size)
{
    uint64_t header_size = strlen(header);
    size_t size = sizeof header_size + header_size + data_size;
    char *bytes = gw_alloc(size, 1);
    assert_non_null(bytes);
    memcpy(mempcpy(mempcpy(bytes, &header_size, sizeof header_size), header, header_size), data, data_size);
    const char *path = scratch_write(name, bytes, size);
    gw_free(bytes);
    return path;
}

void assert_reason(const gw_error *err, const char *words)
{
    if (!strstr(err->reason, words))
        fail_msg("the reason lacks '%s': %s", words, err->reason);
}
