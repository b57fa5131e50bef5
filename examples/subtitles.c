/* Prints a recording's subtitles as they are found. The file is streamed, so it may have any length.
 *
 *     cc subtitles.c $(pkg-config --cflags --libs godwit godwit-io) -o subtitles
 *     ./subtitles openai/whisper-base talk.mp3 > talk.srt */
#include <godwit/audio.h>
#include <godwit/godwit.h>
#include <godwit/hub.h>

#include <stdio.h>

typedef struct state {
    gw_audio *audio;
    gw_subtitles *subtitles;
    gw_status writing;
} state;

static gw_status read_samples(void *user, size_t recording, float *samples, size_t capacity, size_t *count,
                              gw_error *err)
{
    (void)recording;
    return gw_audio_read(((state *)user)->audio, samples, capacity, count, err);
}

static void print_segment(void *user, const gw_segment *segment)
{
    state *s = user;
    if (gw_subtitles_add(s->subtitles, segment, NULL) || fputs(gw_subtitles_take(s->subtitles, NULL), stdout) < 0)
        s->writing = GW_BAD_FILE;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: subtitles MODEL AUDIO\n", stderr);
        return 2;
    }
    state s = {0};
    gw_transcribe_request request;
    gw_transcribe_request_init(&request, sizeof request);
    request.count = 1;
    request.read = read_samples;
    request.segment = print_segment;
    request.user = &s;

    char folder[4096];
    gw_model *model = NULL;
    gw_session *session = NULL;
    gw_error err = {"cannot write the subtitles"};
    int failed = gw_audio_open(argv[2], NULL, &s.audio, &err) || gw_subtitles_create(NULL, &s.subtitles, &err) ||
                 gw_hub_resolve(argv[1], NULL, folder, sizeof folder, &err) ||
                 gw_model_open(folder, NULL, &model, &err) || gw_session_create(model, NULL, &session, &err) ||
                 gw_transcribe(session, &request, NULL, &err) || s.writing || fflush(stdout) != 0;
    if (failed)
        fprintf(stderr, "%s\n", err.reason);
    gw_session_destroy(session);
    gw_model_close(model);
    gw_subtitles_destroy(s.subtitles);
    gw_audio_close(s.audio);
    return failed;
}
