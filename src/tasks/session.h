#pragma once

#include "tasks/batcher.h"

struct gw_session {
    const gw_model *model;
    gw_runner *runner;
    gw_batcher batcher;
    float *full_rows; /* a batch's embeddings, before truncate_dim */
    size_t full_rows_capacity;
    bool running; /* so that a callback cannot start a second call */
    gw_session_stats stats;
};

/* Fails for NULL, and during another call. */
gw_status gw_session_check_idle(const gw_session *session, gw_error *err);
