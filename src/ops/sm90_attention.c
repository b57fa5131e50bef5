/* Which attention problems the Hopper kernel takes, and what each tile is expected to cost. */
#include "ops/sm90_rows.h"
#include "problem/sm90_shapes.h"

static bool heads_aligned(gw_heads heads)
{
    return (uintptr_t)heads.data % 16 == 0 && heads.token_stride > 0 && heads.token_stride % 8 == 0 &&
           heads.head_stride > 0 && heads.head_stride % 8 == 0;
}

const char *gw_sm90_attention_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_attention_problem *attention = &problem->attention;
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
    if (attention->dtype != GW_F16 && attention->dtype != GW_BF16)
        return "needs fp16 or bf16 operands";
    if (attention->head_size != 32 && attention->head_size != 64)
        return "needs a head size of 32 or 64";
    if (!(attention->scale > 0))
        return "needs a positive scale";
    if (attention->bias.values)
        return "takes no relative bias";
    if (attention->tokens == 0 || attention->sequences == 0)
        return "needs at least one token";
    if (!heads_aligned(attention->q) || !heads_aligned(attention->k) || !heads_aligned(attention->v) ||
        !heads_aligned(attention->out))
        return "needs heads that start on multiples of 16 bytes";
    return NULL;
}

static float estimate(const gw_device *device, const gw_attention_problem *attention, gw_tactic tactic)
{
    int64_t length = gw_ceil_div(attention->tokens, attention->sequences);
    int64_t groups = attention->sequences * attention->heads * gw_ceil_div(length, 64);
    int queries = groups > 2LL * device->processors && length > 64 ? 128 : 64;
    int keys = length > 64 ? 128 : 64;
    return 1.0F + (float)(tactic.tile_m != queries) + (float)(tactic.tile_n != keys) + 0.1F * (float)tactic.stages;
}

int gw_sm90_attention_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
#define TILE(queries, keys) {.tile_m = (queries), .tile_n = (keys), .cluster = 1},
    static const gw_tactic tiles[] = {GW_SM90_ATTENTION_TILES(TILE)};
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(tiles); i++)
        for (gw_tactic tactic = tiles[i]; tactic.stages < 4;) {
            tactic.stages = tactic.stages ? tactic.stages + 1 : 2;
            out[count++] = (gw_candidate){tactic, estimate(device, &problem->attention, tactic)};
        }
    return count;
}
