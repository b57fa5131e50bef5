/* What transcribe's flags say, and the rules between them. */
#pragma once

#include "base/memory.h"
#include "base/status.h"

#include <godwit/subtitles.h>

/* These follow the order of --format's choices, after a zero that means "not given". */
enum { TRANSCRIPT_TEXT = 1, TRANSCRIPT_TXT, TRANSCRIPT_SRT, TRANSCRIPT_VTT, TRANSCRIPT_TSV, TRANSCRIPT_JSONL };
enum { TRANSCRIPT_ALL = TRANSCRIPT_JSONL + 1, MOST_FORMATS = TRANSCRIPT_ALL - TRANSCRIPT_TXT };

typedef struct transcription_flags {
    gw_transcribe_options options; /* this and the next start with the library's defaults */
    gw_subtitles_desc lines;
    int32_t channel;
    int format;
    const char *folder;
    const char *temperature, *increment, *suppress_tokens, *clip_timestamps, *seed; /* as typed */

    gw_subtitles_desc formats[MOST_FORMATS]; /* those to write, once settled */
    size_t format_count;
    gw_arena lists; /* the memory of the options' arrays */
} transcription_flags;

struct options;

void transcription_flags_init(transcription_flags *t);
gw_status transcription_flags_settle(struct options *opts, gw_error *err);
