/* The search step on a CPU. Only its pass over all of a row's logits differs between instruction sets. */
#pragma once

#include "problem/problem.h"

enum { GW_LOGIT_BLOCK = 64 };

/* Returns the logarithm of the sum of exponentials, which a NaN or +inf makes NaN, and gives each block's maximum. */
typedef float gw_summarise_fn(const float *logits, int64_t count, float *maxima);

void gw_search_on_cpu(const gw_stream *stream, const gw_call *call, gw_summarise_fn *summarise);
