/* A context, as the public kernel calls see it. */
#pragma once

#include "ops/op.h"

#include <godwit/context.h>

#include <stdatomic.h>

struct gw_context {
    gw_device device;
    bool overlap;
    gw_pool *pool;
    atomic_bool pool_is_taken;
    gw_warning_fn warning;
    void *user;
};

/* The caller's stream, entered. On a CPU it has the pool, unless another thread does. */
typedef struct gw_visit {
    gw_stream stream;
    int previous;
} gw_visit;

gw_status gw_context_enter(gw_context *context, void *stream, gw_visit *out, gw_error *err);
void gw_context_leave(gw_context *context, const gw_visit *visit);

/* Checks the workspace, and runs the chosen kernel on the caller's stream. */
gw_status gw_context_launch(gw_context *context, void *stream, const gw_choice *choice, const gw_problem *problem,
                            void *workspace, size_t workspace_bytes, gw_error *err);
