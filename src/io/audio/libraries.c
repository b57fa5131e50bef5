#include "io/audio/libraries.h"

#include <dlfcn.h>
#include <string.h>

typedef struct symbol {
    const char *name;
    void *pointer; /* to the function pointer that receives it */
} symbol;

/* The library stays for the life of the process, so loading it again costs only a look-up. */
static gw_status load(const char *file, const char *package, const symbol *symbols, gw_error *err)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_NODELETE);
    for (; library && symbols->name; symbols++) {
        void *address = dlsym(library, symbols->name);
        if (!address)
            break;
        memcpy(symbols->pointer, (const void *)&address, sizeof address);
    }
    if (symbols->name)
        gw_error_set(err, "%s: install it (apt install %s)", dlerror(), package);
    if (library)
        (void)dlclose(library);
    return symbols->name ? GW_UNSUPPORTED : GW_OK;
}

gw_status gw_sndfile_load(gw_sndfile_calls *calls, gw_error *err)
{
    const symbol symbols[] = {
        {"sf_open_fd", (void *)&calls->open_fd}, {"sf_readf_float", (void *)&calls->readf_float},
        {"sf_command", (void *)&calls->command}, {"sf_error", (void *)&calls->error},
        {"sf_close", (void *)&calls->close},     {0},
    };
    return load("libsndfile.so.1", "libsndfile1", symbols, err);
}

gw_status gw_soxr_load(gw_soxr_calls *calls, gw_error *err)
{
    const symbol symbols[] = {
        {"soxr_create", (void *)&calls->create},
        {"soxr_process", (void *)&calls->process},
        {"soxr_delete", (void *)&calls->destroy},
        {0},
    };
    return load("libsoxr.so.0", "libsoxr0", symbols, err);
}
