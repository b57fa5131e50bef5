/* How every call reports: a status, and on failure a reason. The library never aborts, exits or prints. */
#ifndef GODWIT_STATUS_H
#define GODWIT_STATUS_H

#ifdef __cplusplus
#define GW_API extern "C" __attribute__((visibility("default")))
#else
#define GW_API __attribute__((visibility("default")))
#endif

typedef enum gw_status {
    GW_OK = 0,
    GW_INVALID = 1,      /* the request is wrong: change the call */
    GW_UNSUPPORTED = 2,  /* the request is sound, but this build or device cannot serve it */
    GW_BAD_FILE = 3,     /* a file is missing, unreadable, unwritable or malformed */
    GW_NO_MEMORY = 4,    /* on the host or the device */
    GW_DEVICE_FAULT = 5, /* the GPU or its driver failed */
    GW_CANCELLED = 6,    /* the caller's callback asked to stop */
    GW_NETWORK = 7       /* a download failed */
} gw_status;

/* Written only on failure, as UTF-8: what was found, what was needed and, if known, what to do.
 * Every call accepts NULL for it. */
typedef struct gw_error {
    char reason[1024];
} gw_error;

/* The library's version, as "major.minor.patch". */
GW_API const char *gw_version(void);

#endif
