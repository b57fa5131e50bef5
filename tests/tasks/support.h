/* What the tasks' tests share: allocations that can be counted and made to fail, and tiny checkpoints. */
#pragma once

#include "scratch.h"

enum { WIDTH = 8 };

/* The linker sends the library's allocations through these. */
extern long allocations, failing_allocation;

/* A bias and a weight for each layer, all of side WIDTH. A layer with "norm" in its name has a vector as its weight. */
void write_square_weights(const char *const *layers, size_t count);
