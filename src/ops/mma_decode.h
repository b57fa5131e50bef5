/* The attention table's row for few queries. */
#pragma once

#include "ops/sm90_rows.h"

gw_declines_fn gw_mma_decode_declines;
gw_tactics_fn gw_mma_decode_tactics;
size_t gw_mma_decode_workspace(const gw_device *device, const gw_problem *problem);
