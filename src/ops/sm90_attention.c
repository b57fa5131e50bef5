/* Which attention problems the Hopper kernel takes, and what each tile is expected to cost. */
#include "ops/attention_rows.h"
#include "ops/sm90_rows.h"
#include "problem/sm90_attention_shapes.h"

/* A step's values, the next one's keys, and a load in flight. */
enum { LEAST_STAGES = 3 };

/* No more stages than a block has loads for: a small block can start beside the previous kernel. */
static bool fit_stages(const gw_device *device, const gw_attention_problem *p, gw_tactic *tactic)
{
    const int resident = gw_sm90_attention_resident(device, p, *tactic);
    const int64_t rounds =
        gw_ceil_div(gw_sm90_attention_tiles(p, tactic->tile_m), (int64_t)resident * device->processors);
    const int64_t loads = 2 * rounds * gw_ceil_div(p->keys.rows, tactic->tile_n);
    const int least = (int)gw_min(loads, LEAST_STAGES);
    for (tactic->stages = (int)gw_min(loads, GW_SM90_ATTENTION_MAX_STAGES); tactic->stages >= least; tactic->stages--) {
        const gw_sm90_attention_layout layout = gw_sm90_attention_layout_of(device, p, *tactic);
        /* Past four stages, room is better spent on the next tile's queries. */
        if (layout.end <= gw_sm90_attention_room(device, resident) &&
            (tactic->stages <= 4 || layout.query_buffers > 1 || rounds == 1))
            return true;
    }
    return false;
}

/* In microseconds, fitted to an H100. */
static float estimate(const gw_device *device, const gw_attention_problem *p, gw_tactic tactic)
{
    const gw_sm90_attention_variant variant = gw_sm90_attention_variant_for(p, tactic);
    const int64_t queries = gw_mean_rows(&p->queries, p->sequences);
    const double keys = gw_mean_keys_walked(p, tactic.tile_m);
    const double tiles = (double)gw_sm90_attention_tiles(p, tactic.tile_m);
    const int resident = gw_sm90_attention_resident(device, p, tactic);
    const double load = tiles / device->processors;
    const double blocks =
        gw_sm90_attention_queues(device, p, tactic.tile_m, resident) ? load + 0.5 * resident : ceil(load);
    const double rounds = fmax(1, blocks / resident);
    const double groups =
        resident * fmin(variant.groups, (double)gw_ceil_div(queries, GW_SM90_ATTENTION_GROUP_QUERIES));

    /* A group's step is a chain of latencies, which the other groups lengthen, until the tensor cores are full. */
    const double size = variant.keys / 128.0, width = (variant.head_size + variant.value_size) / 128.0;
    const bool adjusts = variant.kind >= GW_ADJUSTED_ATTENTION;
    const double alone = 0.15 + size * (0.42 + 0.26 * width + (adjusts ? 0.7 : 0));
    const double shared = alone + (groups - 1) * size * (adjusts ? 0.4 : 0.22);
    const double step = fmax(shared, groups * size * width * 0.34);
    const double loads = resident * size * width * (p->head_size % 16 == 0 ? 0.55 : 1.1) * fmin(1, load);
    const double tile = 0.4 + groups * (0.1 + 0.15 / resident) + ceil(keys / variant.keys) * fmax(step, loads);
    const double memory = 2.0 * (double)p->sequences * p->kv_heads * keys * (p->head_size + p->value_size) / 2.9e6;
    return (float)(1.4 + fmax(rounds * tile, memory));
}

int gw_sm90_attention_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    const gw_attention_problem *p = &problem->attention;
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(gw_sm90_attention_variants); i++) {
        const gw_sm90_attention_variant *variant = &gw_sm90_attention_variants[i];
        gw_tactic tactic = {.tile_m = variant->groups * GW_SM90_ATTENTION_GROUP_QUERIES, .tile_n = variant->keys};
        /* Of the variants that hold the problem, the narrowest for each tile. */
        bool is_listed = false;
        for (int j = 0; j < count; j++)
            is_listed |= out[j].tactic.tile_m == tactic.tile_m && out[j].tactic.tile_n >= tactic.tile_n;
        if (!is_listed && gw_sm90_attention_holds(variant, p) &&
            gw_sm90_attention_piece(p, tactic.tile_n) % GW_SM90_ATTENTION_LEAST_PIECE == 0 &&
            fit_stages(device, p, &tactic))
            out[count++] = (gw_candidate){tactic, estimate(device, p, tactic)};
    }
    return count;
}

const char *gw_sm90_scores_decline(const gw_device *device, const gw_attention_problem *p)
{
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
    if (p->dtype != GW_F16 && p->dtype != GW_BF16)
        return "needs fp16 or bf16 operands";
    if (gw_softcap_declines(p))
        return gw_softcap_declines(p);
    return gw_attention_unhonoured(p, GW_ALL_ATTENTION_OPTIONS & ~(GW_NO_KEYS | GW_INDIRECT_KEYS | GW_STRIDED_SCORES));
}

const char *gw_sm90_attention_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_attention_problem *p = &problem->attention;
    const char *reason = gw_sm90_scores_decline(device, p);
    if (reason)
        return reason;
    if (!gw_attention_is_aligned(p) || p->value_size % 8 != 0)
        return "needs heads that start, and values that end, on multiples of 16 bytes";
    if (!gw_heads_suit_tma(p->q) || !gw_heads_suit_tma(p->k) || !gw_heads_suit_tma(p->v))
        return "needs strides of q, k and v from 0 to 2^40 bytes";
    if (gw_sm90_attention_piece(p, GW_SM90_ATTENTION_LEAST_PIECE) != GW_SM90_ATTENTION_LEAST_PIECE)
        return "needs pages of a multiple of 8 keys";
    if (gw_query_slots(p, GW_SM90_ATTENTION_GROUP_QUERIES) > INT32_MAX / 2 / p->heads)
        return "takes at most 2^30 tiles of queries";
    gw_candidate candidates[GW_MAX_TACTICS];
    return gw_sm90_attention_tactics(device, problem, candidates) > 0 ? NULL : "has no tile that fits shared memory";
}

size_t gw_sm90_attention_workspace(const gw_device *device, const gw_problem *problem)
{
    return gw_sm90_attention_queues(device, &problem->attention, GW_SM90_ATTENTION_GROUP_QUERIES, 1) ? sizeof(uint32_t)
                                                                                                     : 0;
}
