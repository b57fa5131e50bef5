#pragma once

#include "problem/problem.h"

#include <godwit/attention.h>

/* Reads the caller's descriptor, checks that its shapes agree, and poses it to the kernels. */
gw_status gw_attention_pose(const gw_attention_desc *callers, gw_attention_desc *desc, gw_attention_problem *out,
                            gw_error *err);
