/* The file is ffmpeg's standard input, so no name can be taken for a flag or an address. It answers in the Sun AU
 * format, whose header is six numbers and sets no limit on the length. */
#include "io/audio/ffmpeg.h"

#include "base/limits.h"
#include "base/number.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CANCEL_MILLISECONDS = 50 };

/* Those that hold their own sound. A playlist under any name would have ffmpeg read the other files that it lists. */
static char containers[] =
    "aa,aac,aax,ac3,act,adx,aea,aiff,amr,amrnb,amrwb,ape,asf,au,avi,avr,caf,codec2,dhav,dsf,dss,dts,dtshd,dv,eac3,flac,"
    "flv,g722,g723_1,g729,gsm,gxf,iff,ilbc,ircam,ivr,live_flv,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,"
    "nistsphere,nsp,nsv,nut,nuv,ogg,oma,pvf,qcp,rm,sbc,sds,shn,sln,sox,spdif,swf,tak,truehd,tta,voc,vqf,w64,wav,wsd,"
    "wtv,wv,wve,xwma";

/* Returns an errno. */
static int spawn(gw_ffmpeg *f, int input, int output, int log)
{
    char rate[16], channels[16];
    (void)snprintf(rate, sizeof rate, "%d", f->form.sample_rate);
    (void)snprintf(channels, sizeof channels, "%d", f->form.channels);
    /* clang-format off */
    char *const arguments[] = {
        "ffmpeg", "-nostdin", "-hide_banner", "-nostats", "-loglevel", "repeat+level+info",
        f->overruns_wav ? "-ignore_length" : "-threads", "1", /* WAV needs no threads, and only WAV takes the first */
        "-format_whitelist", containers,
        "-protocol_whitelist", f->reads_pipe ? "pipe" : "file", "-i", f->reads_pipe ? "pipe:0" : "file:/dev/stdin",
        "-vn", "-sn", "-dn", "-map_metadata", "-1", "-ar", rate, "-ac", channels, /* 0 keeps the file's own */
        "-af", GW_GAP_FILTER, "-c:a", "pcm_f32be", "-f", "au", "pipe:1", NULL};
    /* clang-format on */
    posix_spawn_file_actions_t actions;
    int cause = posix_spawn_file_actions_init(&actions);
    if (cause)
        return cause;
    const int streams[] = {input, output, log};
    for (int i = 0; i < 3 && !cause; i++)
        cause = posix_spawn_file_actions_adddup2(&actions, streams[i], i);
    if (!cause)
        cause = posix_spawnp(&f->process, arguments[0], &actions, NULL, arguments, environ);
    (void)posix_spawn_file_actions_destroy(&actions);
    return cause;
}

static void close_stream(int *descriptor)
{
    if (*descriptor >= 0)
        (void)close(*descriptor);
    *descriptor = -1;
}

static gw_status launch(gw_ffmpeg *f, int input, gw_error *err)
{
    int samples[2] = {-1, -1}, log[2] = {-1, -1};
    int cause = pipe2(samples, O_CLOEXEC) || pipe2(log, O_CLOEXEC) ? errno : spawn(f, input, samples[1], log[1]);
    close_stream(&samples[1]);
    close_stream(&log[1]);
    f->samples = samples[0];
    f->log = log[0];
    f->started = true;
    if (!cause)
        return GW_OK;
    f->process = 0;
    char buffer[128];
    return GW_FAIL(err, cause == ENOENT || cause == EACCES ? GW_UNSUPPORTED : GW_BAD_FILE, "cannot start ffmpeg: %s",
                   strerror_r(cause, buffer, sizeof buffer));
}

static const char *after(const char *text, const char *marker)
{
    const char *found = strstr(text, marker);
    return found ? found + strlen(marker) : NULL;
}

/* "01:02:03.45", or "N/A". */
static double seconds_of(const char *text)
{
    static const double units[] = {3600, 60, 1, 0.01};
    double seconds = 0;
    for (size_t i = 0; i < GW_COUNT(units); i++) {
        char *end;
        seconds += units[i] * (double)strtol(text, &end, 10);
        if (end == text)
            return -1;
        text = end + (*end != '\0');
    }
    return seconds;
}

/* Those that stamp each packet. In the others ffmpeg infers the times, and can be wrong. */
static bool keeps_times(const char *format)
{
    static const char *const names[] = {"matroska,", "mov,", "flv,", "live_flv,", "asf,", "mpegts,", "mpeg,"};
    for (size_t i = 0; i < GW_COUNT(names); i++)
        if (strstr(format, names[i]) == format)
            return true;
    return false;
}

static void note_times(gw_ffmpeg *f)
{
    static const char input[] = "[info] Input #0, ", warning[] = "[warning] ";
    if (strstr(f->line, input) == f->line)
        f->fills_gaps = keeps_times(f->line + strlen(input));
    if (!f->fills_gaps || strstr(f->line, warning) != f->line)
        return;
    /* A frame without a time logs "nan", which completes its pair. */
    const char *text = f->line + strlen(warning);
    const double number = gw_number_in(text);
    if (!isnan(number) || strcmp(text + (*text == '-'), "nan") == 0)
        gw_gaps_note(&f->gaps, number);
}

static void note_line(gw_ffmpeg *f)
{
    note_times(f);
    const char *duration = after(f->line, "[info]   Duration: "), *error = after(f->line, "[error] ");
    if (duration && f->form.duration < 0)
        f->form.duration = seconds_of(duration);
    error = error ? error : after(f->line, "[fatal] ");
    /* The output's times start again where the rate or the channels change, which harms no sample. */
    if (!error || f->complaint[0] || strstr(f->line, "[info] ") || strstr(error, "increasing dts to muxer"))
        return;
    const char *unnamed = after(error, f->reads_pipe ? "pipe:0: " : "/dev/stdin: ");
    (void)snprintf(f->complaint, sizeof f->complaint, "%s", unnamed ? unnamed : error);
}

static void read_log(gw_ffmpeg *f)
{
    char block[4096];
    const ssize_t size = read(f->log, block, sizeof block);
    if (size == 0 || (size < 0 && errno != EINTR))
        close_stream(&f->log);
    for (ssize_t i = 0; i < size; i++)
        if (block[i] == '\n') {
            f->line[f->line_size] = '\0';
            f->line_size = 0;
            note_line(f);
        } else if (f->line_size + 1 < sizeof f->line) {
            f->line[f->line_size++] = block[i];
        }
}

/* Gives the bytes of samples that wait in the pipe, or 0 once both streams have ended. The log is read meanwhile, or
 * ffmpeg would block on it, and by the end has told of every gap among those samples. */
static gw_status await_samples(gw_ffmpeg *f, size_t *ready, gw_error *err)
{
    for (*ready = 0; *ready == 0 && (f->samples >= 0 || f->log >= 0);) {
        struct pollfd streams[] = {{.fd = f->log, .events = POLLIN}, {.fd = f->samples, .events = POLLIN}};
        if (poll(streams, GW_COUNT(streams), CANCEL_MILLISECONDS) <= 0 && f->cancel && f->cancel(f->user))
            return GW_FAIL(err, GW_CANCELLED, "reading was cancelled");
        int bytes = 0;
        if (streams[1].revents && ioctl(f->samples, FIONREAD, &bytes) != 0)
            return GW_FAIL(err, GW_BAD_FILE, "cannot read from ffmpeg");
        const int logged = poll(streams, 1, 0);
        if (logged > 0)
            read_log(f);
        else if (logged == 0 && bytes > 0)
            *ready = (size_t)bytes;
        else if (logged == 0 && streams[1].revents)
            close_stream(&f->samples);
    }
    return GW_OK;
}

/* Stops short only when both streams have ended. */
static gw_status receive(gw_ffmpeg *f, void *bytes, size_t wanted, size_t *size, gw_error *err)
{
    size_t ready = 1;
    for (*size = 0; *size < wanted && ready > 0;) {
        GW_TRY(await_samples(f, &ready, err));
        const ssize_t more = ready ? read(f->samples, (char *)bytes + *size, wanted - *size) : 0;
        if (more > 0)
            *size += (size_t)more;
        else if (more == 0 || errno != EINTR)
            close_stream(&f->samples);
    }
    return GW_OK;
}

/* 0 for success, and also where the program ignores SIGCHLD and so cannot know. */
static int reap(gw_ffmpeg *f)
{
    int ending = 0;
    while (f->process && waitpid(f->process, &ending, 0) < 0 && errno == EINTR)
        continue;
    f->process = 0;
    return ending;
}

static gw_status refuse(const gw_ffmpeg *f, gw_error *err)
{
    if (strstr(f->complaint, "does not contain any stream"))
        return GW_FAIL(err, GW_BAD_FILE, "has no audio track");
    if (strstr(f->complaint, "Format not on whitelist"))
        return GW_FAIL(err, GW_BAD_FILE,
                       "has no audio track in a container that Godwit reads, and a playlist is never followed");
    const char *complaint = f->complaint[0] ? f->complaint : "it stopped without a reason";
    if (f->frames > 0)
        return GW_FAIL(err, GW_BAD_FILE, "ffmpeg failed after %.1f s: %s", (double)f->frames / f->form.sample_rate,
                       complaint);
    if (f->reads_pipe && strstr(complaint, "partial file"))
        return GW_FAIL(err, GW_BAD_FILE,
                       "keeps its index at its end, as most MP4 and M4A files do, so it cannot be read from a pipe: "
                       "give the file's name");
    return GW_FAIL(err, GW_BAD_FILE, "%sis not audio, or is damaged (ffmpeg: %s)", f->reads_pipe ? "is empty, " : "",
                   complaint);
}

gw_status gw_ffmpeg_start(gw_ffmpeg *f, int descriptor, bool is_pipe, gw_error *err)
{
    enum { MAGIC, DATA_OFFSET, DATA_SIZE, ENCODING, RATE, CHANNELS, FIELDS };
    uint32_t header[FIELDS] = {0};
    char annotation[256];
    size_t size;
    f->reads_pipe = is_pipe;
    f->form.duration = -1;
    GW_TRY(launch(f, descriptor, err));
    GW_TRY(receive(f, header, sizeof header, &size, err));
    const size_t annotation_size = be32toh(header[DATA_OFFSET]) - sizeof header;
    if (size < sizeof header || memcmp(header, ".snd", 4) != 0 || annotation_size > sizeof annotation)
        return refuse(f, err);
    f->form.sample_rate = (int32_t)be32toh(header[RATE]);
    f->form.channels = (int32_t)be32toh(header[CHANNELS]);
    return receive(f, annotation, annotation_size, &size, err);
}

static gw_status receive_frames(gw_ffmpeg *f, float *frames, size_t wanted, size_t *count, gw_error *err)
{
    const size_t frame_size = (size_t)f->form.channels * sizeof *frames;
    size_t size;
    const gw_status status = receive(f, frames, wanted * frame_size, &size, err);
    *count = size / frame_size;
    for (size_t i = 0; i < size / sizeof *frames; i++) {
        uint32_t bits;
        memcpy(&bits, frames + i, sizeof bits);
        bits = be32toh(bits);
        memcpy(frames + i, &bits, sizeof bits);
    }
    return status;
}

/* A damaged time must not become days of silence. A stream's stated duration may be its first fragment's, or 0. */
static void open_gap(gw_ffmpeg *f, double seconds)
{
    const double end = (double)f->frames / f->form.sample_rate + seconds;
    const bool is_past_end = !f->reads_pipe && f->form.duration > 0 && end > f->form.duration + 1;
    if (seconds > 0 && end <= GW_MAX_FILLED_SECONDS && !is_past_end)
        f->owed_silence += llround(seconds * f->form.sample_rate);
    else
        f->doubtful_seconds += fabs(seconds);
}

/* Opens the gaps that are due, and says how many of the next `wanted` frames come before another. */
static size_t frames_before_gap(gw_ffmpeg *f, size_t wanted)
{
    while (f->gaps.count > 0 && f->owed_silence == 0) {
        const double ahead =
            round(f->gaps.waiting[0].position * f->form.sample_rate) - (double)(f->frames - f->silence);
        if (ahead > 0)
            return (size_t)fmin(ahead, (double)wanted);
        open_gap(f, gw_gaps_take(&f->gaps));
    }
    return wanted;
}

/* Sound or silence, and none only at the end. A gap counts only if sound follows: ffmpeg's last time is arbitrary. */
static gw_status read_stretch(gw_ffmpeg *f, float *frames, size_t capacity, size_t *count, gw_error *err)
{
    const size_t frame_size = (size_t)f->form.channels * sizeof *frames;
    size_t ready;
    *count = 0;
    GW_TRY(await_samples(f, &ready, err));
    if (ready == 0)
        return GW_OK;
    const size_t wanted =
        frames_before_gap(f, (size_t)gw_min((int64_t)capacity, gw_ceil_div((int64_t)ready, (int64_t)frame_size)));
    if (f->owed_silence == 0)
        return receive_frames(f, frames, wanted, count, err);
    *count = (size_t)gw_min((int64_t)capacity, f->owed_silence);
    memset(frames, 0, *count * frame_size);
    f->owed_silence -= (int64_t)*count;
    f->silence += (int64_t)*count;
    return GW_OK;
}

gw_status gw_ffmpeg_read(gw_ffmpeg *f, float *frames, size_t capacity, size_t *count, gw_error *err)
{
    gw_status status = GW_OK;
    *count = 0;
    for (size_t more = 1; status == GW_OK && more > 0 && *count < capacity; *count += more) {
        status = read_stretch(f, frames + *count * (size_t)f->form.channels, capacity - *count, &more, err);
        f->frames += (int64_t)more;
    }
    if (status != GW_OK || *count == capacity)
        return status;
    /* It reports success for an MP4 file whose samples have gone by in the pipe before their index came. */
    return reap(f) != 0 || (f->frames == 0 && f->complaint[0]) ? refuse(f, err) : GW_OK;
}

void gw_ffmpeg_close(gw_ffmpeg *f)
{
    if (!f->started)
        return;
    if (f->process)
        (void)kill(f->process, SIGKILL);
    (void)reap(f);
    close_stream(&f->samples);
    close_stream(&f->log);
    f->started = false;
}
