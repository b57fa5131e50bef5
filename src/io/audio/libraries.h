/* libsndfile and soxr, loaded at their first use. Linked in, they would bring nine libraries into every process, among
 * them OpenMP's, which pins the process to one core where OMP_PROC_BIND is set. */
#pragma once

#include "base/status.h"

#include <sndfile.h>
#include <soxr.h>

typedef struct gw_sndfile_calls {
    __typeof__(sf_open_fd) *open_fd;
    __typeof__(sf_readf_float) *readf_float;
    __typeof__(sf_command) *command;
    __typeof__(sf_error) *error;
    __typeof__(sf_close) *close;
} gw_sndfile_calls;

typedef struct gw_soxr_calls {
    __typeof__(soxr_create) *create;
    __typeof__(soxr_process) *process;
    __typeof__(soxr_delete) *destroy;
} gw_soxr_calls;

gw_status gw_sndfile_load(gw_sndfile_calls *calls, gw_error *err);
gw_status gw_soxr_load(gw_soxr_calls *calls, gw_error *err);
