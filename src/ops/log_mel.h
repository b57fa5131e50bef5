/* The constants of the log-mel op. */
#pragma once

#include "problem/log_mel.h"

/* Triangles on Slaney's mel scale from 0 to 8000 Hz, each of unit area. `bands` holds `bins`. */
void gw_mel_fill(gw_mel_tables *tables, gw_mel_band *bands, int32_t bins);
