#include "io/callbacks.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

gw_status gw_hub_check_cancel(const gw_hub_desc *desc, gw_error *err)
{
    return desc->cancel && desc->cancel(desc->user) ? GW_FAIL(err, GW_CANCELLED, "the download was cancelled") : GW_OK;
}

gw_status gw_hub_wait(const gw_hub_desc *desc, int64_t milliseconds, gw_error *err)
{
    enum { STEP = 50 };
    for (; milliseconds > 0; milliseconds -= STEP) {
        GW_TRY(gw_hub_check_cancel(desc, err));
        (void)nanosleep(&(struct timespec){.tv_nsec = gw_min(milliseconds, STEP) * 1000000}, NULL);
    }
    return GW_OK;
}

void gw_hub_warn(const gw_hub_desc *desc, const char *format, ...)
{
    gw_error message;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message.reason, sizeof message.reason, format, arguments);
    va_end(arguments);
    gw_error_set(&message, "%s", message.reason); /* which makes it valid UTF-8 */
    if (desc->warning)
        desc->warning(desc->user, message.reason);
}
