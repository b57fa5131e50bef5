/* The caller's cancel and warning callbacks. */
#pragma once

#include "base/status.h"

#include <godwit/hub.h>

gw_status gw_hub_check_cancel(const gw_hub_desc *desc, gw_error *err);
/* Sleeps, unless the caller cancels. */
gw_status gw_hub_wait(const gw_hub_desc *desc, int64_t milliseconds, gw_error *err);
void gw_hub_warn(const gw_hub_desc *desc, const char *format, ...) __attribute__((format(printf, 2, 3)));
