#pragma once

#include "base/common.h"

/* Near keys have a bucket each, and far ones share buckets that widen logarithmically. */
int32_t gw_t5_bucket(int32_t bucket_count, int32_t max_distance, bool bidirectional, int32_t key_less_query);
