#include "console.h"

#include "utf8.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 1200, BAR_WIDTH = 20 };

static bool progress_allowed;
static atomic_bool bar_shown;
static double last_drawn;

double seconds_now(void)
{
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void say(const char *kind, const char *message)
{
    char shown[MESSAGE_BYTES];
    utf8_excerpt(message, strlen(message), sizeof shown, shown, sizeof shown);
    console_clear_progress();
    (void)fprintf(stderr, "godwit: %s: %s\n", kind, shown);
}

void console_error(const char *message)
{
    say("error", message);
}

void console_warn(const char *format, ...)
{
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    say("warning", message);
}

void console_warning_callback(void *user, const char *message)
{
    (void)user;
    say("warning", message);
}

void console_allow_progress(bool allowed)
{
    const char *terminal = getenv("TERM");
    progress_allowed = allowed && isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
}

static size_t terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 10 ? size.ws_col : 80;
}

void console_progress(double fraction, const char *format, ...)
{
    if (!progress_allowed || seconds_now() - last_drawn < 0.1)
        return;
    last_drawn = seconds_now();
    char line[256], shown[sizeof line];
    int used = 0;
    if (fraction >= 0) {
        int percent = fraction < 1 ? (int)(fraction * 100) : 100;
        used = snprintf(line, sizeof line, "[%-*.*s] %3d%%  ", BAR_WIDTH, percent * BAR_WIDTH / 100,
                        "####################", percent);
    }
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line + used, sizeof line - (size_t)used, format, arguments);
    va_end(arguments);
    /* A line that wraps could not be redrawn. */
    utf8_excerpt(line, strlen(line), terminal_columns() - 4, shown, sizeof shown);
    atomic_store(&bar_shown, true);
    (void)fprintf(stderr, "\r%s\033[K", shown);
}

void console_clear_progress(void)
{
    static const char erase[] = "\r\033[K";
    if (atomic_exchange(&bar_shown, false) && write(STDERR_FILENO, erase, sizeof erase - 1) < 0)
        progress_allowed = false;
}
