/* Whisper's features, and its logits. gw_generate() takes the features in its request.
 *
 * Features are FP32 [mel_bins, mel_frames] for each window, in host memory; gw_model_info has the two sizes. */
#ifndef GODWIT_SPEECH_H
#define GODWIT_SPEECH_H

#include <godwit/model.h>

/* The features of one clip of mono 16 kHz samples, as transformers' WhisperFeatureExtractor computes them: the clip is
 * filled up with silence to a window, 160 samples a frame. A longer one is an error. `out` holds `capacity` floats. */
GW_API gw_status gw_log_mel(gw_session *session, const float *samples, size_t count, float *out, size_t capacity,
                            gw_error *err);

/* As gw_logits(), for one window: `feature_count` floats, and the decoder's ids from its start token on. */
GW_API gw_status gw_speech_logits(gw_session *session, const float *features, size_t feature_count, const int32_t *ids,
                                  size_t count, float *out, size_t capacity, gw_error *err);

#endif
