/* Where a track starts late or pauses, by its container's times. Silence goes there, so that cues match the video. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* An ffmpeg filter. At the first frame and at each jump it logs two warnings: the seconds of sound so far, and the
 * container's time. It then renumbers the frames, so that times that start again, as in joined files, are no error.
 * aresample could fill gaps itself, but holds each in memory whole, and drops the sound after a jump back. */
#define GW_GAP_FILTER "asetpts='if(not(N)+gt(abs(T-N/SR-ld(0)),0.25),st(0,T-N/SR);print(N/SR,24);print(T,24));N/SR/TB'"

/* In seconds. A position counts the decoded sound alone. A negative length casts doubt on the gap before it. */
typedef struct gw_gap {
    double position, length;
} gw_gap;

/* Starts zeroed. */
typedef struct gw_gaps {
    gw_gap waiting[64]; /* the log is only a pipe's buffer ahead of the samples */
    size_t count;
    bool has_begun, has_lost_count, awaits_time;
    double position;    /* the latest that the filter gave */
    double lag;         /* of that position behind the container's time */
    double stray_until; /* a jump back before this position shows that the last gap was a stray time */
} gw_gaps;

/* Takes each number that the filter logs. */
void gw_gaps_note(gw_gaps *gaps, double number);

/* Removes the first gap, and gives its length. */
double gw_gaps_take(gw_gaps *gaps);
