/* GW_WEIGHT_PANELS: an FP32 [n, k] matrix stored as [ceil(n / 16), k, 16], with zeros for the rows past n.
 *
 * A step along k is one cache line, which holds one AVX-512 vector or two of AVX2, so both read a panel from front to
 * back. The matrix's stride is unused. */
#pragma once

#include "base/common.h"

enum { GW_PANEL_WIDTH = 16 };

/* Where element [row, column] of the matrix lies. */
GW_INLINE int64_t gw_panels_index(int64_t k, int64_t row, int64_t column)
{
    return (row / GW_PANEL_WIDTH * k + column) * GW_PANEL_WIDTH + row % GW_PANEL_WIDTH;
}

size_t gw_panels_bytes(int64_t n, int64_t k);

/* Stores `count` contiguous rows as rows `first` onwards. Threads may store different rows at once; the one that
 * stores the last row also writes the zeros. */
void gw_panels_pack(float *panels, int64_t n, int64_t k, int64_t first, int64_t count, const float *rows);
