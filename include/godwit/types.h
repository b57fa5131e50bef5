/* Element types, activations, and the callbacks that long calls share. */
#ifndef GODWIT_TYPES_H
#define GODWIT_TYPES_H

#include <stdint.h>

typedef enum gw_dtype {
    GW_DTYPE_AUTO = 0, /* in a request: let the library choose */
    GW_F32 = 1,
    GW_F16 = 2,
    GW_BF16 = 3,
    GW_E4M3 = 4
} gw_dtype;

typedef enum gw_activation {
    GW_IDENTITY = 0,
    GW_GELU = 1, /* with erf */
    GW_GELU_TANH = 2,
    GW_RELU = 3,
    GW_SILU = 4,
    GW_TANH = 5,
    GW_SIGMOID = 6
} gw_activation;

/* Callbacks run on the calling thread and receive their descriptor's `user` pointer. */
typedef void (*gw_progress_fn)(void *user, int64_t done, int64_t total);
typedef int (*gw_cancel_fn)(void *user); /* nonzero ends the call with GW_CANCELLED */
typedef void (*gw_warning_fn)(void *user, const char *message);

#endif
