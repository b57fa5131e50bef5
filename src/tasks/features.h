/* Windows of speech that a caller gives as features. */
#pragma once

#include "tasks/session.h"

/* Fails unless a model that takes speech is given `windows` of features, and any other model none. */
gw_status gw_check_features(const gw_model *model, const float *features, size_t floats, size_t windows, gw_error *err);

/* Encodes windows `first` to first + count - 1 of the features into places 0 to count - 1. */
gw_status gw_encode_features(gw_session *session, const float *features, size_t first, int32_t count, gw_error *err);
