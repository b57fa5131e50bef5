/* Numbers as JSON text, many times faster than printf, which could not keep up with a GPU. */
#pragma once

#include "base/common.h"

/* Each call may touch this many bytes. It returns the end of its text, and adds no NUL. */
enum { DECIMAL_ROOM = 32 };

char *decimal_integer(char *out, int32_t value);
/* For finite values. The text has a point or an exponent, and reads back as the same float. */
char *decimal_float(char *out, float value);
