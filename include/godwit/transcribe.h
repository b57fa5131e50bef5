/* Speech to timed text with a Whisper model, by OpenAI's rules. Audio is mono at 16 kHz, as floats from -1 to 1.
 *
 *     gw_transcript *transcript = NULL;
 *     if (gw_transcribe_samples(session, samples, count, NULL, &transcript, &err) == GW_OK)
 *         for (size_t i = 0; gw_transcript_segment(transcript, i); i++)
 *             puts(gw_transcript_segment(transcript, i)->text);
 *     gw_transcript_destroy(transcript);
 *
 * gw_transcribe() streams any number of recordings of any length. After any failure the session still works. */
#ifndef GODWIT_TRANSCRIBE_H
#define GODWIT_TRANSCRIBE_H

#include <godwit/model.h>

enum { GW_SAMPLE_RATE = 16000 };

/* The names and defaults are those of OpenAI's transcribe(), down to `skip_silence`. NAN stands for its None. */
typedef struct gw_transcribe_options {
    size_t size;
    const char *language; /* a code or an English name: "de", "German"; default: NULL, detected in each recording */
    const char *task;     /* "transcribe" (default) or "translate", into English */
    const char *initial_prompt; /* UTF-8; of a long one the end is kept, with a warning; default: NULL */
    const char *prefix;         /* UTF-8 that each window's text continues, and leaves out; default: NULL */

    const double *temperature; /* tried in turn until a window passes the two tests below; default: 0, 0.2, ... 1 */
    size_t temperature_count;
    double compression_ratio_threshold; /* a window fails above it; default: 2.4 */
    double logprob_threshold;           /* a window fails below it; default: -1 */
    double no_speech_threshold;         /* above it, a window below logprob_threshold is skipped; default: 0.6 */

    double patience;              /* with beams: stop at beam_size x patience hypotheses; default: NAN, 1 */
    double length_penalty;        /* from 0 to 1; default: NAN, which ranks by mean log-probability */
    double max_initial_timestamp; /* in seconds; default: 1 */

    const int32_t *suppress_tokens; /* -1 stands for the non-speech symbols; default: just -1 */
    size_t suppress_token_count;
    const double *clip_timestamps; /* start, end, start, ... in seconds, ascending; default: none, all the audio */
    size_t clip_timestamp_count;

    const char *prepend_punctuations;       /* with word_timestamps: marks that join the next word */
    const char *append_punctuations;        /* and the previous one */
    double hallucination_silence_threshold; /* with word_timestamps, in seconds; default: NAN */

    int32_t beam_size;                  /* at temperature 0, up to 32; default: 0, greedy */
    int32_t best_of;                    /* samples above temperature 0, up to 32; default: 0, one */
    int32_t sample_len;                 /* the most tokens a window; default: 0, half of the decoder's positions */
    int32_t condition_on_previous_text; /* default: 1 */
    int32_t carry_initial_prompt;       /* it leads every window's prompt; default: 0 */
    int32_t suppress_blank;             /* default: 1 */
    int32_t without_timestamps;         /* a segment a window; default: 0 */
    int32_t word_timestamps;            /* default: 0 */

    int32_t skip_silence;    /* long silences are not decoded; times stay the recording's own; default: 1 */
    int32_t split_at_pauses; /* a recording's pieces share a batch, and none is prompted with another; default: 0 */
    int32_t batch_size;      /* the most windows in a batch, and recordings open at once; default: 0, by device */
    int32_t look_ahead;      /* seconds read past a window to find the recording's loudness; default: 180 */
    uint64_t seed;           /* of the draws above temperature 0; default: 0 */
} gw_transcribe_options;

GW_API void gw_transcribe_options_init(gw_transcribe_options *options, size_t size);
/* Finds the mistakes that need no model to tell, before one is loaded. gw_transcribe() checks these and the rest. */
GW_API gw_status gw_transcribe_options_check(const gw_transcribe_options *options, gw_error *err);

/* Times are seconds from the recording's start. Texts are valid UTF-8 with a closing NUL. They keep their leading
 * space, so a recording's text is its segments' texts joined. */
typedef struct gw_word {
    const char *text;
    size_t text_size;
    double start, end;
    double probability;
} gw_word;

/* The library owns these two structs, and only ever appends fields to them. A segment is never blank, lies within its
 * recording, and starts no earlier than the one before it ends. */
typedef struct gw_segment {
    size_t size;
    size_t recording;
    int64_t id; /* counts a recording's segments from 0 */
    double start, end;
    const char *text;
    size_t text_size;
    const int32_t *tokens; /* with the timestamp tokens */
    size_t token_count;
    const gw_word *words; /* with word_timestamps */
    size_t word_count;
    const char *language; /* a code */
    int64_t seek;         /* this and the rest describe its window: where it starts, in frames of 10 ms */
    double temperature, avg_logprob, compression_ratio, no_speech_prob;
} gw_segment;

typedef struct gw_recording_summary {
    size_t size;
    size_t recording;
    const char *reason;          /* why it failed or was stopped; NULL if it is complete */
    const char *language;        /* a code; NULL if none was given and there was no sound to tell it by */
    double language_probability; /* 1 unless it was detected */
    double duration;             /* of the samples that were read */
    int64_t segments;
    int32_t status; /* a gw_status */
} gw_recording_summary;

/* Recordings are numbered from 0 and begun in that order, at most batch_size at a time. Those in hand take turns, and
 * may end in any order. What a callback is given lasts until it returns. All but `read` may be NULL. */
typedef struct gw_transcribe_request {
    size_t size;
    size_t count; /* of recordings */

    /* Writes up to `capacity` of the recording's next samples, and how many; 0 is its end. Open the recording at the
     * first call. A failure ends this recording alone, once the samples before it are transcribed; but GW_CANCELLED
     * ends the call. */
    gw_status (*read)(void *user, size_t recording, float *samples, size_t capacity, size_t *count, gw_error *err);
    /* A recording's segments come in order, each as soon as it is final. */
    void (*segment)(void *user, const gw_segment *segment);
    /* Every segment before this time has been given. */
    void (*progress)(void *user, size_t recording, double seconds);
    /* Called once for each recording that `read` was called for, also when the call fails or is cancelled. Close it. */
    void (*finished)(void *user, const gw_recording_summary *summary);

    gw_cancel_fn cancel; /* asked between reads, and while a search runs */
    gw_warning_fn warning;
    void *user;
} gw_transcribe_request;

GW_API void gw_transcribe_request_init(gw_transcribe_request *request, size_t size);

/* Windows of different recordings share a batch. Options are checked before anything is read, also if there are no
 * recordings, and may be NULL. If a recording fails, the others go on, and the call then gives the first failure. */
GW_API gw_status gw_transcribe(gw_session *session, const gw_transcribe_request *request,
                               const gw_transcribe_options *options, gw_error *err);

/* All the results of one recording in memory. What its functions return lasts as long as it does. */
typedef struct gw_transcript gw_transcript;

/* On failure *out is NULL. */
GW_API gw_status gw_transcribe_samples(gw_session *session, const float *samples, size_t count,
                                       const gw_transcribe_options *options, gw_transcript **out, gw_error *err);
GW_API void gw_transcript_destroy(gw_transcript *transcript);

GW_API const gw_recording_summary *gw_transcript_summary(const gw_transcript *transcript);
GW_API const gw_segment *gw_transcript_segment(const gw_transcript *transcript, size_t index); /* NULL past the last */
GW_API const char *gw_transcript_warning(const gw_transcript *transcript, size_t index);       /* NULL past the last */

#endif
