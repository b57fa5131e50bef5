#include "cpu/panels.h"

size_t gw_panels_bytes(int64_t n, int64_t k)
{
    return (size_t)gw_round_up(n, GW_PANEL_WIDTH) * (size_t)k * sizeof(float);
}

/* The rows lie in one panel. A few columns go at a time: at some k, all the rows compete for one set of the cache. */
static void transpose_into_panel(float *restrict panel, int64_t k, int64_t count, const float *restrict rows)
{
    for (int64_t start = 0; start < k; start += GW_PANEL_WIDTH) {
        int64_t end = gw_min(start + GW_PANEL_WIDTH, k);
        for (int64_t row = 0; row < count; row++)
            for (int64_t column = start; column < end; column++)
                panel[column * GW_PANEL_WIDTH + row] = rows[row * k + column];
    }
}

void gw_panels_pack(float *panels, int64_t n, int64_t k, int64_t first, int64_t count, const float *rows)
{
    int64_t end = first + count;
    for (int64_t row = first; row < end;) {
        int64_t next = gw_min(gw_round_up(row + 1, GW_PANEL_WIDTH), end);
        transpose_into_panel(panels + gw_panels_index(k, row, 0), k, next - row, rows + (row - first) * k);
        row = next;
    }
    if (count == 0 || end < n)
        return;
    for (int64_t row = n; row % GW_PANEL_WIDTH != 0; row++)
        for (int64_t column = 0; column < k; column++)
            panels[gw_panels_index(k, row, column)] = 0;
}
