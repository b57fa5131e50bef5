/* What the folder of a model that takes speech says outside config.json. */
#pragma once

#include "models/family.h"

/* Reads the alignment heads, and refuses a preprocessor_config.json that asks for other features than ours. */
gw_status gw_speech_configure(const char *dir, gw_architecture *model, gw_error *err);
