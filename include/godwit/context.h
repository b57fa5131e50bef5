/* Where kernels that are called directly run.
 *
 * Such a call takes the caller's memory, which is on the context's device, and allocates nothing. On a GPU it queues
 * its work on the caller's stream and returns without waiting, so it can be captured into a CUDA graph. A stream is a
 * cudaStream_t, and NULL is the legacy default stream. On a CPU the stream is NULL, and the work is done when the
 * call returns.
 *
 * A workspace is scratch memory of at least the size that the call's query gives, with any contents. It starts on a
 * multiple of GW_WORKSPACE_ALIGNMENT, and serves one stream at a time. It may be NULL where that size is 0. */
#ifndef GODWIT_CONTEXT_H
#define GODWIT_CONTEXT_H

#include <godwit/status.h>
#include <godwit/types.h>

#include <stddef.h>
#include <stdint.h>

#define GW_WORKSPACE_ALIGNMENT 64

/* A device and, on a CPU, worker threads. Threads may share it: a call that finds the workers busy runs on its own
 * thread alone, with the same result. */
typedef struct gw_context gw_context;

typedef struct gw_context_desc {
    size_t size;
    const char *device;    /* "auto" (default), "cpu", "cuda" or "cuda:N" */
    gw_warning_fn warning; /* told of stale tactics and the like, for as long as the context lasts; default: NULL */
    void *user;
    int64_t threads;         /* on a CPU; default: 0, the processors available */
    const char *tactic_file; /* where GEMM plans find tuned tactics; default: NULL, as in <godwit/tune.h> */
} gw_context_desc;

GW_API void gw_context_desc_init(gw_context_desc *desc, size_t size);

/* desc may be NULL. On failure *out is NULL. */
GW_API gw_status gw_context_create(const gw_context_desc *desc, gw_context **out, gw_error *err);

/* Destroy its plans first. */
GW_API void gw_context_destroy(gw_context *context);

/* "cpu" or "cuda:N": where the operands must be. */
GW_API const char *gw_context_device(const gw_context *context);

#endif
