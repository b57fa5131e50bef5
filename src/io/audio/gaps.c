#include "io/audio/gaps.h"

#include "base/status.h"

#include <string.h>

/* Codecs' own delays are shorter. */
static const double SHORTEST_GAP = 0.2;

static void add_gap(gw_gaps *gaps, gw_gap gap)
{
    if (gaps->count < GW_COUNT(gaps->waiting))
        gaps->waiting[gaps->count++] = gap;
    else
        gaps->waiting[gaps->count - 1].length += gap.length;
}

void gw_gaps_note(gw_gaps *gaps, double number, double position)
{
    gaps->awaits_time = !gaps->awaits_time;
    if (gaps->awaits_time) {
        gaps->heard = number;
        return;
    }
    const double lag = number - gaps->heard;
    /* ffmpeg builds its filters anew where the rate or the channels change. */
    if (gaps->heard == 0 && gaps->has_begun)
        gaps->origin = position;
    else if (lag - gaps->lag > SHORTEST_GAP)
        add_gap(gaps, (gw_gap){gaps->origin + gaps->heard, lag - gaps->lag});
    gaps->lag = lag;
    gaps->has_begun = true;
}

double gw_gaps_take(gw_gaps *gaps)
{
    const double length = gaps->waiting[0].length;
    memmove(gaps->waiting, gaps->waiting + 1, --gaps->count * sizeof *gaps->waiting);
    return length;
}
