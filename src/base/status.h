#pragma once

#include "base/common.h"

#include <godwit/status.h>

GW_BEGIN_C

/* Both accept a NULL err, and keep the reason valid UTF-8. */
void gw_error_set(gw_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Puts "context: " before the reason. */
void gw_error_prefix(gw_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Copies the caller's descriptor over `defaults`, which is the library's own, already initialised. NULL keeps them. */
gw_status gw_desc_read(void *defaults, size_t size, const void *callers, const char *type_name, gw_error *err);
/* Fills a caller's struct of `callers_size` bytes, which may be older or newer than ours, and sets its size field. */
void gw_desc_write(void *callers, size_t callers_size, const void *ours, size_t size);

GW_END_C

/* Macros, so that static analysis sees which status is returned: `return GW_FAIL(err, GW_INVALID, "...")`. */
#define GW_FAIL(err, status, ...) (gw_error_set((err), __VA_ARGS__), (status))
#define GW_OUT_OF_MEMORY(err) GW_FAIL((err), GW_NO_MEMORY, "out of memory")

#define GW_TRY(call)                                                                                                   \
    do {                                                                                                               \
        gw_status tried_ = (call);                                                                                     \
        if (tried_ != GW_OK)                                                                                           \
            return tried_;                                                                                             \
    } while (0)
