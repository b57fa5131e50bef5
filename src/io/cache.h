/* One model's part of the Hugging Face cache, which huggingface_hub reads and writes too:
 *
 *     models--ORG--NAME/refs/REVISION             holds a commit
 *                       blobs/ETAG                a whole file; ETAG.incomplete is the start of one
 *                       snapshots/COMMIT/FILE     a relative link to a blob
 *                       .no_exist/COMMIT/FILE     the hub said that the commit has no such file
 *                       .not_served/COMMIT/FILE   ours alone: a mirror's bare 404, which other tools should not trust
 *                       trees/COMMIT.json         the commit's list of files, where huggingface_hub has saved it
 *     .locks/models--ORG--NAME/ETAG.lock */
#pragma once

#include "formats/file.h"
#include "io/digest.h"

typedef struct gw_cache {
    gw_path root, folder, locks;
    char commit[GW_SHA1_DIGITS + 1]; /* empty until one is chosen */
    gw_path snapshot;
} gw_cache;

typedef enum gw_cached {
    GW_CACHED_PRESENT,
    GW_CACHED_ABSENT,  /* from the commit */
    GW_CACHED_MISSING, /* the commit has it, and the cache does not */
    GW_CACHED_UNKNOWN
} gw_cached;

/* Touches no file. */
gw_status gw_cache_locate(const char *model, gw_cache *cache, gw_error *err);
gw_status gw_cache_choose(gw_cache *cache, const char *commit, gw_error *err);

/* Chooses the commit that the revision is or last was, if that is known. */
gw_status gw_cache_recall(gw_cache *cache, const char *revision, gw_error *err);
gw_status gw_cache_remember(const gw_cache *cache, const char *revision, gw_error *err);

gw_cached gw_cache_look_up(const gw_cache *cache, const char *name);
gw_status gw_cache_mark_absent(const gw_cache *cache, const char *name, bool hub_vouches, gw_error *err);

/* "blobs/ETAG" and its lock, with their folders made. */
gw_status gw_cache_prepare_blob(const gw_cache *cache, const char *etag, gw_path *blob, gw_path *lock, gw_error *err);
/* Puts a blob in the snapshot. Hold its lock. */
gw_status gw_cache_link(const gw_cache *cache, const char *name, const char *etag, gw_error *err);

/* Reports errno. */
gw_status gw_cache_failure(const char *path, gw_error *err);
