/* The attention table's rows for many queries on mma.sync. */
#pragma once

#include "ops/sm90_rows.h"

gw_declines_fn gw_mma_attention_declines, gw_mma_tf32x3_attention_declines;
gw_tactics_fn gw_mma_attention_tactics;
