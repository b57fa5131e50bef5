#include "support.h"

#include <math.h>
#include <stdio.h>

long allocations, failing_allocation = -1;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
#define COUNTED(type, function, parameters, arguments, failure)                                                        \
    type __real_##function parameters;                                                                                 \
    type __wrap_##function parameters;                                                                                 \
    type __wrap_##function parameters                                                                                  \
    {                                                                                                                  \
        return allocations++ == failing_allocation ? (failure) : __real_##function arguments;                          \
    }
COUNTED(void *, calloc, (size_t count, size_t size), (count, size), NULL)
COUNTED(void *, realloc, (void *block, size_t size), (block, size), NULL)
COUNTED(int, posix_memalign, (void **block, size_t alignment, size_t size), (block, alignment, size), 1)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)

void write_square_weights(const char *const *layers, size_t count)
{
    enum { MAX_LAYERS = 32 };
    static float values[MAX_LAYERS * (WIDTH + 1) * WIDTH];
    char header[MAX_LAYERS * 256];
    size_t length = 0;
    size_t end = 0;
    for (size_t i = 0; i < 2 * count; i++) {
        const char *layer = layers[i / 2];
        bool vector = i % 2 || strcasestr(layer, "norm");
        size_t begin = end;
        end += sizeof(float) * WIDTH * (vector ? 1 : WIDTH);
        length += (size_t)snprintf(header + length, sizeof header - length,
                                   "%c\"%s.%s\":{\"dtype\":\"F32\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
                                   i ? ',' : '{', layer, i % 2 ? "bias" : "weight", vector ? "8" : "8,8", begin, end);
    }
    memcpy(header + length, "}", 2);
    for (size_t i = 0; i < GW_COUNT(values); i++)
        values[i] = sinf((float)(i * i));
    scratch_write_safetensors("model.safetensors", header, values, end);
}
