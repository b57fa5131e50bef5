/* A gw_summarise_fn in two passes over a row, which stays in L2. */
#pragma once

#include "cpu/search.h"
#include "cpu/vector/functions.h"

#include <math.h>

static inline float larger(float a, float b)
{
    return a > b ? a : b;
}

static inline float block_maximum(const float *logits, int64_t count)
{
    vec maxima = vec_splat(-INFINITY);
    float maximum = -INFINITY;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        maxima = vec_max(maxima, vec_load(logits + i));
    for (; i < count; i++)
        maximum = larger(maximum, logits[i]);
    for (int lane = 0; lane < LANES; lane++)
        maximum = larger(maximum, maxima[lane]);
    return maximum;
}

static float summarise_logits(const float *logits, int64_t count, float *maxima)
{
    float highest = -INFINITY;
    for (int64_t first = 0; first < count; first += GW_LOGIT_BLOCK) {
        maxima[first / GW_LOGIT_BLOCK] = block_maximum(logits + first, gw_min(count - first, GW_LOGIT_BLOCK));
        highest = larger(highest, maxima[first / GW_LOGIT_BLOCK]);
    }
    /* A lane that has met the highest logit would round the many small terms away, so it starts afresh now and then. */
    const int64_t stretch = 64 * (int64_t)LANES;
    double total = 0;
    int64_t i = 0;
    while (i + LANES <= count) {
        vec sums = vec_splat(0);
        for (int64_t end = gw_min(i + stretch, count); i + LANES <= end; i += LANES)
            sums += vec_exp(vec_load(logits + i) - highest);
        for (int lane = 0; lane < LANES; lane++)
            total += sums[lane];
    }
    for (; i < count; i++)
        total += expf(logits[i] - highest);
    return highest + (float)log(total);
}
