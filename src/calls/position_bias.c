/* The tables from which attention's biases by position are made. */
#include "calls/position_bias.h"

#include "base/status.h"

#include <godwit/attention.h>

#include <math.h>

/* Heads beyond the last power of two take every other slope of the next power's. */
void gw_alibi_slopes(int32_t heads, float *slopes)
{
    int32_t power = 1;
    while (power <= heads / 2)
        power *= 2;
    for (int32_t head = 0; slopes && head < heads; head++)
        slopes[head] = (float)exp2(-8 * (head < power ? head + 1 : head - power + 0.5) / power);
}

/* In FP32, as the model was trained: some distances fall on a boundary. */
int32_t gw_t5_bucket(int32_t bucket_count, int32_t max_distance, bool bidirectional, int32_t key_less_query)
{
    const int32_t buckets = bidirectional ? bucket_count / 2 : bucket_count, exact = buckets / 2;
    const int32_t first = bidirectional && key_less_query > 0 ? buckets : 0;
    const int32_t distance = (int32_t)gw_max(-key_less_query, bidirectional ? key_less_query : 0);
    if (distance < exact)
        return first + distance;
    float share = logf((float)distance / (float)exact) / (float)log((double)max_distance / exact);
    return first + (int32_t)gw_min(buckets - 1, exact + (int32_t)(share * (float)(buckets - exact)));
}

gw_status gw_t5_buckets(int32_t bucket_count, int32_t max_distance, int32_t bidirectional, int32_t *buckets,
                        gw_error *err)
{
    enum { MAX_DISTANCE = 1 << 24 };
    const int32_t exact = bucket_count / (bidirectional ? 4 : 2);
    if (exact < 1 || max_distance <= exact || max_distance > MAX_DISTANCE)
        return GW_FAIL(err, GW_INVALID,
                       "%d buckets cannot cover a distance of %d: each direction needs at least 2, and the distance "
                       "must be over half of a direction's, and at most %d",
                       bucket_count, max_distance, MAX_DISTANCE);
    if (!buckets)
        return GW_FAIL(err, GW_INVALID, "gw_t5_buckets() needs a place for the buckets");
    for (int32_t distance = -max_distance; distance <= max_distance; distance++)
        buckets[max_distance + distance] = gw_t5_bucket(bucket_count, max_distance, bidirectional, distance);
    return GW_OK;
}
