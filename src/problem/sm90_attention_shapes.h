/* The tiles of Hopper's attention and the shared memory that they take: what kernel choice and kernels agree on. */
#pragma once

#include "problem/problem.h"

enum { GW_SM90_ATTENTION_HEADER_BYTES = 2048, GW_SM90_ATTENTION_QUERIES = 64, GW_SM90_ATTENTION_MAX_GROUPS = 4 };

/* X(keys, the warpgroups that divide them) */
#define GW_SM90_ATTENTION_TILES(X) X(64, 1) X(64, 4) X(128, 2)

GW_INLINE int gw_sm90_attention_shared_bytes(gw_tactic tactic, int head_size)
{
    return GW_SM90_ATTENTION_HEADER_BYTES + (tactic.tile_m + 2 * tactic.stages * tactic.tile_n) * head_size * 2;
}
