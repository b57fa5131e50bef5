/* Random weights and batches for graphs, and a naive reference that evaluates their recorded nodes in doubles. */
#pragma once

#include "base/memory.h"
#include "plan/plan.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* One way of running a graph. */
typedef struct backend {
    gw_device device;
    gw_dtype dtype;
    bool mimics_gpu;
} backend;

typedef struct fixture {
    backend on;
    gw_graph *graph;
    gw_runner *runner;
    gw_arena arena;
    uint64_t random;
} fixture;

enum { VOCABULARY = 50 };

extern gw_error last_error;

#define assert_ok(call)                                                                                                \
    do {                                                                                                               \
        if ((call) != GW_OK)                                                                                           \
            fail_msg("%s: %s", #call, last_error.reason);                                                              \
    } while (0)

void assert_reason_has(const char *words);

/* Opens a fixture for each type on the CPU, on the CPU with a GPU's paths, and on the GPU if there is one. */
void on_every_backend(void (*test)(fixture *f));

backend cpu_backend(gw_dtype dtype, bool mimics_gpu);
fixture fixture_open(backend on, uint64_t seed);
void fixture_finish(fixture *f);
void fixture_close(fixture *f);

int32_t random_below(fixture *f, int32_t limit);
/* Uniform around `centre`, stored in a random type at an odd address. */
gw_tensor random_tensor(fixture *f, int64_t rows, int64_t columns, float centre, float spread);
gw_value random_lookup(fixture *f, int64_t width, gw_index index);
gw_value random_linear(fixture *f, gw_value x, int32_t parts, int64_t part_width);
gw_value random_norm(fixture *f, gw_value x);
gw_batch random_batch(fixture *f, const int32_t *lengths, int32_t sequences);

/* BERT's shape, with all three outputs; or with `pre_norm`, a causal decoder's. */
void record_transformer(fixture *f, int layers, int64_t width, int32_t heads, bool pre_norm);

int64_t output_rows(const fixture *f, gw_output output, const gw_batch *batch);
float *run(fixture *f, gw_output output, const gw_batch *batch);
double *reference(fixture *f, gw_output output, const gw_batch *batch);
void assert_matches_reference(fixture *f, gw_output output, const gw_batch *batch);
void assert_close(const fixture *f, const float *got, const double *want, int64_t count);
