/* The sizes of the Hopper kernel for attention on a source. A tactic's tile_n is the keys of a block's warps. */
#pragma once

#include "problem/problem.h"

enum {
    GW_SOURCE_HEAD_SIZE = 64,
    GW_SOURCE_BEAMS = 8,      /* of a block */
    GW_SOURCE_WARP_KEYS = 64, /* that a warp holds at once */
    GW_SOURCE_WARP_BYTES = 2 * GW_SOURCE_WARP_KEYS * GW_SOURCE_HEAD_SIZE * 2,
    GW_SOURCE_MOST_WARPS = 8,
    GW_SOURCE_MOST_BLOCKS = 8, /* of a cluster */
    GW_SOURCE_BARRIER_BYTES = 256,
    GW_SOURCE_SENT_BYTES = GW_SOURCE_HEAD_SIZE / 2 * 16 /* for a beam, by a block */
};

GW_INLINE int gw_source_shared_bytes(const gw_beam_attention_problem *attention, gw_tactic tactic)
{
    const int sent = tactic.cluster > 1 ? tactic.cluster * (int)gw_min(attention->beams, GW_SOURCE_BEAMS) : 0;
    return tactic.tile_n / GW_SOURCE_WARP_KEYS * GW_SOURCE_WARP_BYTES + GW_SOURCE_BARRIER_BYTES +
           sent * GW_SOURCE_SENT_BYTES;
}
