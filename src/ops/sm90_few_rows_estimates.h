/* What a tactic of the Hopper GEMMs for few rows is expected to cost, in microseconds, as one kernel in a chain. */
#pragma once

#include "problem/sm90_split_shapes.h"

float gw_sm90_resident_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic);
float gw_sm90_split_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic);

/* The dense kernels', where up to 64 rows stream weights of their own type. */
float gw_sm90_dense_streaming_estimate(const gw_device *device, const gw_gemm_problem *gemm, gw_tactic tactic,
                                       bool divides_k);

/* Sets the overlap and prefetch ratios that suit the rest of the tactic. */
void gw_sm90_split_choose_ratios(const gw_gemm_problem *gemm, gw_tactic *tactic);
