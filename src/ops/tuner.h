/* Finds a GEMM's fastest tactic by running them. */
#pragma once

#include "ops/tactics.h"

enum { GW_MOST_TUNED_TOGETHER = 8 };

/* Fills `out` from a caller's descriptor, which may be NULL. */
gw_status gw_tune_desc_read(const gw_tune_desc *desc, gw_tune_desc *out, gw_error *err);

/* Tunes GEMMs that run one after another, as those of a layer do, reports each and puts it in `results`. Progress is
 * the caller's to tell. A tactic may need the untuned one's workspace, or `workspace_bytes`. */
gw_status gw_tune(const gw_op *op, const gw_stream *stream, const gw_gemm_key *keys, int count, size_t workspace_bytes,
                  const gw_tune_desc *desc, gw_tactics *results, gw_error *err);
