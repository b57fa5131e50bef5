/* Models by name, through the Hugging Face cache. Part of libgodwit-io. */
#ifndef GODWIT_HUB_H
#define GODWIT_HUB_H

#include <godwit/status.h>
#include <godwit/types.h>

#include <stddef.h>
#include <stdint.h>

typedef void (*gw_download_progress_fn)(void *user, const char *file, int64_t bytes_done, int64_t bytes_total);

typedef struct gw_hub_desc {
    size_t size;
    const char *revision;   /* a branch, tag or commit; default: "main" */
    int32_t tokenizer_only; /* leave the weights out; default: 0 */
    int32_t refresh;        /* ask the hub for a newer commit even if the cache can serve; default: 0 */
    gw_download_progress_fn progress;
    gw_cancel_fn cancel;
    gw_warning_fn warning;
    void *user;
} gw_hub_desc;

GW_API void gw_hub_desc_init(gw_hub_desc *desc, size_t size);

/* Writes the folder of `model` to `dir`. An existing folder stands for itself; a name such as
 * "sentence-transformers/all-MiniLM-L6-v2" is served from the cache, after downloading what is missing.
 * Honours HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE. desc may be NULL. */
GW_API gw_status gw_hub_resolve(const char *model, const gw_hub_desc *desc, char *dir, size_t dir_size, gw_error *err);

#endif
