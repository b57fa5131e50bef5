/* For GEMMs that multiply 16-bit x only by weights of its type. */
#pragma once

#include "cuda/launch.cuh"

/* Launches a kernel that widens the call's e4m3 weights into its workspace, exactly and without their scales, and
 * changes the call to read them there. Rows of w must start on multiples of 16 bytes. */
gw_status widen_weights(const gw_stream *stream, gw_call *call, gw_error *err);
