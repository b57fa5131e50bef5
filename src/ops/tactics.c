#include "ops/tactics.h"

#include "base/memory.h"
#include "base/number.h"
#include "ops/attention.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Where the key is, or belongs. */
static size_t place_of(const gw_tactics *tactics, const gw_gemm_key *key)
{
    size_t low = 0, high = tactics->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (gw_compare_keys(&tactics->entries[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const gw_tuned *gw_tactics_find(const gw_tactics *tactics, const gw_gemm_key *key)
{
    const size_t at = place_of(tactics, key);
    return at < tactics->count && gw_compare_keys(&tactics->entries[at].key, key) == 0 ? &tactics->entries[at] : NULL;
}

gw_status gw_tactics_put(gw_tactics *tactics, const gw_tuned *tuned, gw_error *err)
{
    const size_t at = place_of(tactics, &tuned->key);
    if (!gw_tactics_find(tactics, &tuned->key)) {
        if (!gw_reserve((void *)&tactics->entries, &tactics->capacity, tactics->count + 1, sizeof *tuned))
            return GW_OUT_OF_MEMORY(err);
        memmove(tactics->entries + at + 1, tactics->entries + at, (tactics->count++ - at) * sizeof *tuned);
    }
    tactics->entries[at] = *tuned;
    return GW_OK;
}

gw_status gw_tactics_put_all(gw_tactics *tactics, const gw_tactics *from, gw_error *err)
{
    for (size_t i = 0; i < from->count; i++)
        GW_TRY(gw_tactics_put(tactics, &from->entries[i], err));
    return GW_OK;
}

void gw_tactics_release(gw_tactics *tactics)
{
    gw_free(tactics->entries);
    *tactics = (gw_tactics){0};
}

bool gw_tactics_recall(const gw_tactics *tactics, const gw_gemm_key *key, gw_tuned *out)
{
    gw_gemm_key open = *key;
    open.overlap_ratio = open.prefetch_ratio = GW_RATIO_AUTO;
    const gw_tuned *found = gw_tactics_find(tactics, key);
    if (!found)
        found = gw_tactics_find(tactics, &open);
    if (!found)
        return false;
    *out = *found;
    out->key = *key;
    if (key->overlap_ratio != GW_RATIO_AUTO)
        out->tactic.overlap_ratio = key->overlap_ratio;
    if (key->prefetch_ratio != GW_RATIO_AUTO)
        out->tactic.prefetch_ratio = key->prefetch_ratio;
    return true;
}

gw_status gw_tuned_check(const gw_tuned *tuned, const gw_device *device, gw_error *err)
{
    const gw_problem problem = gw_gemm_of_key(&tuned->key);
    const char *name = tuned->kernel->name;
    GW_TRY(gw_gemm_op.validate(&problem, err));
    const char *reason = gw_kernel_declines(tuned->kernel, device, &problem);
    if (reason)
        return GW_FAIL(err, GW_BAD_FILE, "the kernel %s %s", name, reason);
    if (tuned->key.kernel[0] && strcmp(tuned->key.kernel, name) != 0)
        return GW_FAIL(err, GW_BAD_FILE, "the kernel %s is not the one that its problem forces", name);
    gw_candidate offered[GW_MAX_TACTICS];
    const int count = gw_op_candidates(&gw_gemm_op, tuned->kernel, device, &problem, offered);
    for (int i = 0; i < count; i++)
        if (gw_same_tiling(offered[i].tactic, tuned->tactic))
            return GW_OK;
    return GW_FAIL(err, GW_BAD_FILE, "the kernel %s has no such tactic", name);
}

/* FNV-1a. */
static void digest(uint32_t *hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        *hash = (*hash ^ ((const unsigned char *)bytes)[i]) * 16777619U;
}

static void digest_offers(uint32_t *hash, const gw_device *device, const gw_problem *problem)
{
    for (const gw_kernel *kernel = gw_gemm_op.kernels; kernel->name; kernel++) {
        if (gw_kernel_declines(kernel, device, problem))
            continue;
        gw_candidate offered[GW_MAX_TACTICS];
        const int count = gw_op_candidates(&gw_gemm_op, kernel, device, problem, offered);
        digest(hash, kernel->name, strlen(kernel->name));
        for (int i = 0; i < count; i++)
            digest(hash, &offered[i].tactic, sizeof offered[i].tactic);
    }
}

void gw_kernel_set(const gw_device *device, char name[GW_KERNEL_SET_BYTES])
{
    static const gw_dtype types[][3] = {
        {GW_F32, GW_F32, GW_F32}, {GW_F16, GW_F16, GW_F16}, {GW_F16, GW_E4M3, GW_F16}, {GW_E4M3, GW_E4M3, GW_F16}};
    static const int32_t rows[] = {8, 64, 4096};
    uint32_t hash = 2166136261U;
    for (size_t i = 0; i < GW_COUNT(types) * GW_COUNT(rows); i++) {
        const gw_dtype *type = types[i / GW_COUNT(rows)];
        const gw_gemm_key probe = {.m = rows[i % GW_COUNT(rows)],
                                   .n = 3072,
                                   .k = 1536,
                                   .x_dtype = (int32_t)type[0],
                                   .w_dtype = (int32_t)type[1],
                                   .y_dtype = (int32_t)type[2],
                                   .overlap_ratio = GW_RATIO_AUTO,
                                   .prefetch_ratio = GW_RATIO_AUTO};
        const gw_problem problem = gw_gemm_of_key(&probe);
        digest_offers(&hash, device, &problem);
    }
    (void)snprintf(name, GW_KERNEL_SET_BYTES, "%s-%08" PRIx32, GW_VERSION, hash);
}

static gw_status read_ratio(const char *ours, const char *tensorrt_llms, float *ratio, gw_error *err)
{
    const char *name = ours, *text = getenv(name);
    if (!text || !*text)
        text = getenv(name = tensorrt_llms);
    *ratio = GW_RATIO_AUTO;
    if (!text || !*text)
        return GW_OK;
    const double number = gw_number_in(text);
    if (!isfinite(number) || number > 1)
        return GW_FAIL(err, GW_INVALID, "%s is \"%.64s\", but must be a number of at most 1", name, text);
    *ratio = number < 0 ? -1 : (float)fabs(number);
    return GW_OK;
}

gw_status gw_environment_ratios(gw_ratios *out, gw_error *err)
{
    GW_TRY(read_ratio("GODWIT_PDL_OVERLAP_RATIO", "TRTLLM_PDL_OVERLAP_RATIO", &out->overlap, err));
    return read_ratio("GODWIT_PREFETCH_RATIO", "TRTLLM_PREFETCH_RATIO", &out->prefetch, err);
}

gw_status gw_choose_preferred(const gw_preferences *preferences, const gw_op *op, const gw_device *device,
                              gw_problem *problem, gw_choice *out, gw_error *err)
{
    if (op == &gw_attention_op)
        return gw_attention_choose(op, device, problem, NULL, out, err);
    if (op != &gw_gemm_op)
        return gw_op_choose(op, device, problem, out, err);
    problem->gemm.overlap_ratio = preferences->overlap_ratio;
    problem->gemm.prefetch_ratio = preferences->prefetch_ratio;
    GW_TRY(gw_op_choose(op, device, problem, out, err));
    const gw_gemm_key key = gw_gemm_key_of(&problem->gemm);
    gw_tuned tuned;
    if (gw_tactics_recall(&preferences->tactics, &key, &tuned) && !gw_kernel_declines(tuned.kernel, device, problem))
        *out = gw_choice_of(tuned.kernel, tuned.tactic, device, problem);
    return GW_OK;
}
