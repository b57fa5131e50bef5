/* One call of gw_transcribe(): its arguments, checked, and what follows from them. */
#pragma once

#include "tasks/speech/vocabulary.h"

#include <godwit/transcribe.h>

enum { GW_FRAMES_A_TIMESTAMP = 2 };

typedef struct gw_transcriber {
    gw_session *session;
    gw_transcribe_request request;
    gw_transcribe_options options;
    gw_arena memory;
    gw_speech_vocabulary vocabulary;
    gw_search_settings search; /* at temperature 0 */
    gw_id_list initial_prompt, prefix;
    int32_t language; /* GW_NO_LANGUAGE: it is to be detected */
    bool translates;
    int32_t window_frames;
    int32_t context_limit; /* of the earlier tokens in a prompt */
    int32_t batch_size;
} gw_transcriber;

/* Release `memory` afterwards, also after a failure. */
gw_status gw_transcriber_prepare(gw_session *session, const gw_transcribe_request *request,
                                 const gw_transcribe_options *options, gw_transcriber *out, gw_error *err);

static inline gw_status gw_transcriber_check_cancel(const gw_transcriber *transcriber, gw_error *err)
{
    const gw_transcribe_request *request = &transcriber->request;
    return request->cancel && request->cancel(request->user) ? GW_FAIL(err, GW_CANCELLED, "cancelled") : GW_OK;
}
