#include "io/audio/gaps.h"

#include "base/status.h"

#include <string.h>

/* Codecs' own delays are shorter. */
static const double SHORTEST_GAP = 0.2;
static const double LONGEST_STRAY = 1;

static void add_gap(gw_gaps *gaps, gw_gap gap)
{
    if (gaps->count < GW_COUNT(gaps->waiting))
        gaps->waiting[gaps->count++] = gap;
    else
        gaps->waiting[gaps->count - 1].length += gap.length;
}

void gw_gaps_note(gw_gaps *gaps, double number)
{
    gaps->awaits_time = !gaps->awaits_time;
    if (gaps->awaits_time) {
        /* ffmpeg builds its filters anew where the rate or the channels change. */
        gaps->has_lost_count = gaps->has_lost_count || (number == 0 && gaps->has_begun);
        gaps->has_begun = true;
        gaps->position = number;
        return;
    }
    const double jump = number - gaps->position - gaps->lag;
    gaps->lag += jump;
    if (gaps->has_lost_count)
        return;
    if (jump > SHORTEST_GAP)
        gaps->stray_until = gaps->position + LONGEST_STRAY;
    if (jump > SHORTEST_GAP || (jump < -SHORTEST_GAP && gaps->position < gaps->stray_until))
        add_gap(gaps, (gw_gap){gaps->position, jump});
}

double gw_gaps_take(gw_gaps *gaps)
{
    const double length = gaps->waiting[0].length;
    memmove(gaps->waiting, gaps->waiting + 1, --gaps->count * sizeof *gaps->waiting);
    return length;
}
