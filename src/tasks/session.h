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
