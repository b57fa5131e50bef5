#pragma once

/* The code of a language that Whisper knows by this English name, in any case; or else `name` itself. */
const char *gw_language_code(const char *name);
