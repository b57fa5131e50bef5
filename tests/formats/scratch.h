/* A temporary folder for tests that read files. */
#pragma once

#include "formats/file.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* cmocka's setup and teardown. */
int scratch_create(void **state);
int scratch_remove(void **state);

const char *scratch_dir(void);

/* Both return the file's path, which lasts until the next call. */
const char *scratch_write(const char *name, const void *bytes, size_t size);
const char *scratch_write_safetensors(const char *name, const char *header, const void *data, size_t data_size);

#define scratch_write_text(name, text) scratch_write((name), (text), strlen(text))

void assert_reason(const gw_error *err, const char *words);
