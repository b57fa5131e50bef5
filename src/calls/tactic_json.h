/* Tactics and GEMM keys as JSON, for the tactic file and for serialised plans. docs/gemm.md defines the format.
 *
 * Writers return NULL when memory runs out, and take over the values that they are given, even then. */
#pragma once

#include "formats/json.h"
#include "ops/tactics.h"

/* Who is told when tactics are dropped, and what they came from. */
typedef struct gw_listener {
    gw_warning_fn warning; /* may be NULL */
    void *user;
    const char *source;
} gw_listener;

void gw_tell(const gw_listener *listener, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Returns the object or, if either is NULL or memory runs out, releases both. */
json_object *gw_json_with(json_object *object, const char *key, json_object *value);

/* The format's name and version, and an empty list of devices. */
json_object *gw_document_create(const char *format);

/* A later version is GW_UNSUPPORTED. */
gw_status gw_document_parse(const char *text, size_t size, const char *format, json_object **out, gw_error *err);

/* Adds those of the document's tactics that are for this device and kernel set, and are sound. */
gw_status gw_document_get_tactics(const json_object *document, const gw_device *device, const gw_listener *listener,
                                  gw_tactics *into, gw_error *err);

/* Replaces this device's tactics, and leaves those of others. */
gw_status gw_document_set_tactics(json_object *document, const gw_device *device, const gw_tactics *tactics,
                                  gw_error *err);

/* The document owns it. */
const char *gw_document_text(json_object *document, size_t *size);

json_object *gw_key_to_json(const gw_gemm_key *key);
gw_status gw_key_from_json(const json_object *object, gw_gemm_key *out, gw_error *err);
