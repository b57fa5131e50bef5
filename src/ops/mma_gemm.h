/* The mma.sync rows of the GEMM's table: what each accepts, and the tactics that it offers. */
#pragma once

#include "ops/op.h"

const char *gw_mma_dense_declines(const gw_device *device, const gw_problem *problem);
const char *gw_mma_split_declines(const gw_device *device, const gw_problem *problem);
int gw_mma_dense_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
int gw_mma_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
