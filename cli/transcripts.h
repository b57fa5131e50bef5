/* Where transcripts go: a file for each recording and format in --output-dir, or else one output, in input order.
 * A recording that fails before its first segment leaves nothing. */
#pragma once

#include "options.h"
#include "output.h"

typedef struct transcripts transcripts;

/* Comes before the model is loaded, so that a wrong destination costs no download. Close it after a failure too. */
gw_status transcripts_open(const options *opts, output *out, transcripts **opened, gw_error *err);
gw_status transcripts_add(transcripts *t, const gw_segment *segment, gw_error *err);
gw_status transcripts_finish(transcripts *t, const gw_recording_summary *summary, gw_error *err);
void transcripts_close(transcripts *t);
