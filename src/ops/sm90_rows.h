/* The Hopper rows of the kernel tables: what each accepts, and the tactics that it offers. */
#pragma once

#include "ops/op.h"

const char *gw_sm90_dense_declines(const gw_device *device, const gw_problem *problem);
const char *gw_sm90_split_declines(const gw_device *device, const gw_problem *problem);
const char *gw_sm90_tf32x3_declines(const gw_device *device, const gw_problem *problem);
const char *gw_sm90_attention_declines(const gw_device *device, const gw_problem *problem);

int gw_sm90_dense_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
int gw_sm90_split_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
int gw_sm90_tf32x3_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
int gw_sm90_attention_tactics(const gw_device *device, const gw_problem *problem, gw_candidate out[GW_MAX_TACTICS]);
