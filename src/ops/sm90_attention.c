/* Which attention problems the Hopper kernel takes, and what each tile is expected to cost. */
#include "ops/attention_rows.h"
#include "ops/sm90_rows.h"
#include "problem/sm90_attention_shapes.h"

const char *gw_sm90_attention_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_attention_problem *attention = &problem->attention;
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
    if (attention->dtype != GW_F16 && attention->dtype != GW_BF16)
        return "needs fp16 or bf16 operands";
    if (attention->head_size != 32 && attention->head_size != 64)
        return "needs a head size of 32 or 64";
    if (!gw_attention_is_aligned(attention))
        return "needs heads that start on multiples of 16 bytes";
    return gw_attention_unhonoured(attention, GW_RELATIVE_BIAS);
}

/* In microseconds, roughly: a block of keys is a chain of latencies where a group runs alone, and a share of the
 * exponentials and products where several do. The mean length stands for the lengths, which only the device knows. */
static float estimate(const gw_device *device, const gw_attention_problem *attention, gw_tactic tactic)
{
    int64_t length = gw_mean_rows(&attention->queries, attention->sequences);
    int64_t tiles = attention->sequences * attention->heads * gw_ceil_div(length, tactic.tile_m);
    int64_t key_blocks = gw_ceil_div(length, tactic.tile_n);
    int64_t by_memory = device->max_shared_bytes / gw_sm90_attention_shared_bytes(tactic, attention->head_size);
    int64_t resident = tactic.cluster > 1 ? 1 : gw_min(5, by_memory);
    double waves = (double)gw_ceil_div(tiles, resident * device->processors);

    double steps = (double)gw_ceil_div(key_blocks, tactic.cluster);
    double step = 0.3 + 0.004 * tactic.tile_n * (double)gw_min(tactic.cluster, key_blocks) / 1.5;
    bool waits_for_loads = key_blocks > 1 && tactic.stages < 4;
    double alone = waves * (1.5 + steps * step * (waits_for_loads ? 1.2 : 1) + (tactic.cluster > 1 ? 0.2 : 0));
    double shared = 0.4 * (double)gw_ceil_div(tiles, device->processors) * (double)gw_ceil_div(length, 64);
    return (float)(alone + (tiles > device->processors ? shared : 0));
}

int gw_sm90_attention_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
#define TILE(keys, groups) {.tile_m = GW_SM90_ATTENTION_QUERIES, .tile_n = (keys), .cluster = (groups)},
    static const gw_tactic tiles[] = {GW_SM90_ATTENTION_TILES(TILE)};
    int count = 0;
    for (size_t i = 0; i < GW_COUNT(tiles); i++) {
        gw_tactic tactic = tiles[i];
        /* Under a causal mask, a further group's first block of keys could be hidden from a row altogether. With a
         * bias, only the undivided kernel is built. */
        if ((problem->attention.causal || problem->attention.relative.values) && tactic.cluster > 1)
            continue;
        for (tactic.stages = tactic.cluster > 1 ? 4 : 2; tactic.stages <= 4; tactic.stages += 2)
            out[count++] = (gw_candidate){tactic, estimate(device, &problem->attention, tactic)};
    }
    return count;
}
