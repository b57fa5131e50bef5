#include "cpu/kernels.h"
#include "cuda/kernels.h"
#include "cuda/sm90/source_attention.h"
#include "ops/attention_checks.h"
#include "ops/attention_rows.h"
#include "problem/sm90_shapes.h"
#include "problem/sm90_source_shapes.h"

#include <inttypes.h>
#include <stdio.h>

static gw_status validate_cache(const gw_beam_attention_problem *attention, gw_error *err)
{
    const gw_beam_cache *cache = &attention->cache;
    if (!cache->lengths)
        return attention->bias.values ? GW_FAIL(err, GW_INVALID, "a relative bias needs a cache's positions") : GW_OK;
    if (attention->beams > UINT8_MAX + 1)
        return GW_FAIL(err, GW_INVALID, "beams is %" PRId64 ", but slots can name only 256", attention->beams);
    GW_TRY(gw_require_size("the cache's capacity", cache->capacity, err));
    GW_TRY(gw_require_size("slots_stride", cache->slots_stride, err));
    GW_TRY(gw_require_present("slots", cache->slots, err));
    GW_TRY(gw_require_heads("the cache's k", cache->k, attention->dtype, err));
    GW_TRY(gw_require_heads("the cache's v", cache->v, attention->dtype, err));
    GW_TRY(gw_require_heads("new_k", cache->new_k, attention->dtype, err));
    return gw_require_heads("new_v", cache->new_v, attention->dtype, err);
}

static gw_status validate(const gw_problem *problem, gw_error *err)
{
    const gw_beam_attention_problem *attention = &problem->beam_attention;
    GW_TRY(gw_require_size("inputs", attention->inputs, err));
    GW_TRY(gw_require_size("beams", attention->beams, err));
    GW_TRY(gw_require_size("inputs times beams", attention->inputs * attention->beams, err));
    GW_TRY(gw_require_size("tokens", attention->tokens, err));
    GW_TRY(gw_require_size("heads", attention->heads, err));
    GW_TRY(gw_require_size("rows times heads", attention->inputs * attention->beams * attention->heads, err));
    GW_TRY(gw_require_size("head_size", attention->head_size, err));
    if (attention->shared_keys < 0 || attention->shared_keys > attention->tokens)
        return GW_FAIL(err, GW_INVALID, "shared_keys is %d, but must be from 0 to the %" PRId64 " tokens",
                       attention->shared_keys, attention->tokens);
    GW_TRY(gw_require_present("offsets", attention->offsets, err));
    const gw_heads operands[] = {attention->q, attention->k, attention->v, attention->out};
    GW_TRY(gw_require_operands(operands, attention->dtype, true, err));
    GW_TRY(gw_require_scoring(attention->scale, attention->bias, err));
    return validate_cache(attention, err);
}

static void describe(const gw_problem *problem, char *text, size_t size)
{
    const gw_beam_attention_problem *attention = &problem->beam_attention;
    (void)snprintf(text, size, "%" PRId64 " x %" PRId64 " beams on %" PRId64 " shared keys, %d x %d %s",
                   attention->inputs, attention->beams,
                   attention->shared_keys ? attention->inputs * attention->shared_keys : attention->tokens,
                   attention->heads, attention->head_size, gw_dtype_name(attention->dtype));
    if (attention->cache.lengths)
        gw_text_append(text, size, ", cache");
    if (attention->bias.values)
        gw_text_append(text, size, ", relative bias");
}

static const char *cuda_declines(const gw_device *device, const gw_problem *problem)
{
    const char *reason = gw_needs_gpu(device, problem);
    if (reason)
        return reason;
    return problem->beam_attention.head_size <= 256 ? NULL : "needs a head size of at most 256";
}

/* The cache's capacity plays no part, so that a search's time and its bits do not depend on its length limit. */
static float cuda_estimate(const gw_device *device, const gw_beam_attention_problem *attention, gw_tactic tactic)
{
    const int64_t keys = gw_keys_an_input(attention);
    const int64_t blocks =
        attention->inputs * gw_ceil_div(attention->beams, tactic.tile_m) * attention->heads * tactic.cluster;
    const float waves = (float)gw_ceil_div(blocks, (tactic.tile_m > 1 ? 1 : 2) * (int64_t)device->processors);
    const float passes = (float)gw_ceil_div(keys, (int64_t)tactic.tile_n * tactic.cluster);
    const float merge = tactic.cluster > 1 ? 1.5F + 0.01F * (float)tactic.cluster : 0;
    return waves * passes * (0.9F + 0.25F * (float)tactic.tile_m) + merge;
}

/* A tile is the beams that read their shared keys together, by the keys of one pass; a cluster divides the keys. */
static int cuda_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    const gw_beam_attention_problem *attention = &problem->beam_attention;
    const bool narrow = attention->head_size <= 64,
               shares = narrow && !attention->cache.lengths && attention->beams > 1;
    int count = 0;
    for (int beams = 1; beams <= (shares ? GW_BEAM_TILE : 1); beams *= GW_BEAM_TILE) {
        for (int parts = 1; parts <= GW_MAX_KEY_PARTS; parts *= 2) {
            const gw_tactic tactic = {.tile_m = beams, .tile_n = narrow ? 128 : 32, .cluster = parts};
            out[count++] = (gw_candidate){tactic, cuda_estimate(device, attention, tactic)};
        }
    }
    /* A cache is short, so where the blocks would not all run at once, smaller ones waste less on idle warps. */
    const int64_t blocks = attention->inputs * attention->beams * attention->heads;
    for (int shrink = 2; narrow && attention->cache.lengths && shrink <= 4; shrink *= 2) {
        const bool helps = blocks > (int64_t)shrink * device->processors;
        const gw_tactic tactic = {.tile_m = 1, .tile_n = 128 / shrink, .cluster = 1};
        out[count++] = (gw_candidate){tactic, out[0].microseconds * (1 + (helps ? -0.1F : 0.1F) * (float)shrink)};
    }
    return count;
}

static size_t cuda_workspace(const gw_device *device, const gw_problem *problem)
{
    (void)device;
    const gw_beam_attention_problem *attention = &problem->beam_attention;
    const int64_t heads = attention->inputs * attention->beams * attention->heads;
    return (size_t)(heads * GW_MAX_KEY_PARTS * (attention->head_size + 2)) * sizeof(float);
}

static const char *sm90_source_declines(const gw_device *device, const gw_problem *problem)
{
    const gw_beam_attention_problem *attention = &problem->beam_attention;
    if (device->kind != GW_CUDA || device->sm != 90)
        return "needs compute capability 9.0";
    if (attention->cache.lengths)
        return "takes no cache";
    if (attention->dtype == GW_F32 || attention->head_size != GW_SOURCE_HEAD_SIZE)
        return "needs 16-bit heads of 64";
    const gw_heads operands[] = {attention->q, attention->k, attention->v, attention->out};
    for (size_t i = 0; i < GW_COUNT(operands); i++)
        if (!gw_heads_are_aligned(operands[i], attention->dtype))
            return "needs pointers and strides aligned to 16 bytes";
    return NULL;
}

/* A cluster that finds no room starts only when another has ended, so blocks that fill a multiprocessor count as half.
 */
static float sm90_source_estimate(const gw_device *device, const gw_beam_attention_problem *attention, gw_tactic tactic)
{
    const int64_t clusters = attention->inputs * gw_ceil_div(attention->beams, GW_SOURCE_BEAMS) * attention->heads;
    const int64_t together = device->max_shared_bytes / gw_source_shared_bytes(attention, tactic);
    const int64_t room = together * gw_sm90_resident_clusters(device, tactic.cluster) / (together > 1 ? 1 : 2);
    const int64_t passes = gw_ceil_div(gw_keys_an_input(attention), (int64_t)tactic.tile_n * tactic.cluster);
    const int64_t blocks_held = gw_min(together, gw_ceil_div(clusters * tactic.cluster, device->processors));
    const float pass = 1 + 0.001F * (float)(blocks_held * tactic.tile_n);
    return 1 + 0.1F * (float)tactic.cluster + (float)(gw_ceil_div(clusters, gw_max(room, 1)) * passes) * pass;
}

static int sm90_source_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS])
{
    static const int sizes[] = {1, 2, 3, 4, 6, 8};
    int count = 0;
    for (size_t warps = 0; warps < GW_COUNT(sizes); warps++) {
        for (size_t blocks = 0; blocks < GW_COUNT(sizes); blocks++) {
            const gw_tactic tactic = {
                .tile_m = GW_SOURCE_BEAMS, .tile_n = sizes[warps] * GW_SOURCE_WARP_KEYS, .cluster = sizes[blocks]};
            out[count++] = (gw_candidate){tactic, sm90_source_estimate(device, &problem->beam_attention, tactic)};
        }
    }
    return count;
}

static const char *cpu_vector_declines(const gw_device *device, gw_cpu_level level, const gw_problem *problem)
{
    if (!gw_has_cpu_level(device, level))
        return gw_needs_cpu_level(level);
    if (problem->beam_attention.dtype != GW_F32)
        return "needs fp32";
    return problem->beam_attention.head_size % 16 == 0 ? NULL : "needs a head size that is a multiple of 16";
}

static const char *cpu_avx512_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX512, problem);
}

static const char *cpu_avx2_declines(const gw_device *device, const gw_problem *problem)
{
    return cpu_vector_declines(device, GW_CPU_AVX2, problem);
}

static const gw_kernel kernels[] = {
    {"sm90_source", sm90_source_declines, GW_IF_HOPPER(gw_beam_attention_sm90_source), sm90_source_tactics, NULL},
    {"cuda", cuda_declines, GW_IF_CUDA(gw_beam_attention_cuda), cuda_tactics, cuda_workspace},
    {"cpu_avx512", cpu_avx512_declines, GW_IF_X86(gw_beam_attention_cpu_avx512), NULL, gw_beam_attention_cpu_workspace},
    {"cpu_avx2", cpu_avx2_declines, GW_IF_X86(gw_beam_attention_cpu_avx2), NULL, gw_beam_attention_cpu_workspace},
    {"cpu_plain", gw_needs_cpu, gw_beam_attention_cpu_plain, NULL, gw_beam_attention_cpu_workspace},
    {0},
};

const gw_op gw_beam_attention_op = {"beam_attention", validate, describe, kernels};
