/* The launcher of the Hopper kernel for attention on a source. */
#pragma once

#include "problem/problem.h"

GW_BEGIN_C

gw_kernel_fn gw_beam_attention_sm90_source;

GW_END_C
