/* What overrides the estimates when a GEMM's kernel is chosen: tuned tactics, and the environment's ratios. */
#pragma once

#include "ops/gemm_key.h"

typedef struct gw_tuned {
    gw_gemm_key key;
    const gw_kernel *kernel;
    gw_tactic tactic;
    float microseconds;
} gw_tuned;

/* For one device, in the order of their keys. A zeroed table is empty. */
typedef struct gw_tactics {
    gw_tuned *entries;
    size_t count, capacity;
} gw_tactics;

/* Replaces any entry with the same key. */
gw_status gw_tactics_put(gw_tactics *tactics, const gw_tuned *tuned, gw_error *err);
gw_status gw_tactics_put_all(gw_tactics *tactics, const gw_tactics *from, gw_error *err);
const gw_tuned *gw_tactics_find(const gw_tactics *tactics, const gw_gemm_key *key);
void gw_tactics_release(gw_tactics *tactics);

/* The key's entry or, where it sets ratios, the one tuned without them, with these put in. */
bool gw_tactics_recall(const gw_tactics *tactics, const gw_gemm_key *key, gw_tuned *out);

/* Whether they differ at most in their ratios. */
static inline bool gw_same_tiling(gw_tactic a, gw_tactic b)
{
    return a.tile_m == b.tile_m && a.tile_n == b.tile_n && a.cluster == b.cluster && a.stages == b.stages;
}

/* Fails unless the entry's row offers this tactic for its problem, so that no file can launch anything else. */
gw_status gw_tuned_check(const gw_tuned *tuned, const gw_device *device, gw_error *err);

/* The library's version, and a digest of the GEMM's rows and of the tactics that they offer on this device. */
enum { GW_KERNEL_SET_BYTES = 48 };
void gw_kernel_set(const gw_device *device, char name[GW_KERNEL_SET_BYTES]);

typedef struct gw_ratios {
    float overlap, prefetch; /* GW_RATIO_AUTO where they are unset */
} gw_ratios;

gw_status gw_environment_ratios(gw_ratios *out, gw_error *err);

/* A model's. A zeroed struct prefers nothing. */
typedef struct gw_preferences {
    gw_setting overlap_ratio, prefetch_ratio;
    gw_tactics tactics;
} gw_preferences;

/* As gw_op_choose(), but a GEMM's problem is first given the ratios, and takes its tuned tactic if there is one. */
gw_status gw_choose_preferred(const gw_preferences *preferences, const gw_op *op, const gw_device *device,
                              gw_problem *problem, gw_choice *out, gw_error *err);
