/* Ctrl-C and its kin end the process at once, but never in the middle of a write, and leave no temporary file. */
#pragma once

#include <stdbool.h>

void signals_install(void);

/* A signal that comes between these two takes effect at the second, or after a second if a write is stuck. */
void signals_hold(void);
void signals_resume(void);

/* The file to remove on the way out, or NULL. The string must outlive its use here. */
void signals_set_temporary(const char *path);

/* From now on the first signal only asks the command to wind up. A second ends it, and so does a delay of seconds. */
void signals_ask_first(void);
bool signals_asked(void);
/* Ends the process if a signal has asked for that. */
void signals_obey(void);
