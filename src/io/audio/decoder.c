/* libsndfile goes first on a file, since ffmpeg takes a tenth of a second to start. A pipe cannot be tried twice, so
 * there ffmpeg goes first. */
#include "io/audio/decoder.h"

#include "base/limits.h"
#include "formats/file.h"

#include <endian.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define INSTALL_FFMPEG "install ffmpeg (apt install ffmpeg) and put it on PATH"

static void close_file(gw_audio_decoder *d)
{
    if (d->file)
        (void)d->sf.close(d->file);
    d->file = NULL;
}

/* Leaves d->file NULL if libsndfile cannot read it. */
static gw_status try_sndfile(gw_audio_decoder *d, gw_error *err)
{
    GW_TRY(gw_sndfile_load(&d->sf, err));
    /* Opening writes libsndfile's global error and log. We read neither, so a pipe, which may wait for long, takes no
     * turn. */
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    if (!d->is_pipe)
        (void)pthread_mutex_lock(&opening);
    /* Some versions close the descriptor on failure, whatever they are told. */
    d->file = d->sf.open_fd(fcntl(d->descriptor, F_DUPFD_CLOEXEC, 3), SFM_READ, &d->header, SF_TRUE);
    if (!d->is_pipe)
        (void)pthread_mutex_unlock(&opening);
    if (d->file) {
        const bool known = !d->is_pipe && d->header.frames != SF_COUNT_MAX;
        d->form = (gw_audio_info){.duration = known ? (double)d->header.frames / d->header.samplerate : -1,
                                  .sample_rate = d->header.samplerate,
                                  .channels = d->header.channels};
    }
    return GW_OK;
}

static bool is_wav(const gw_audio_decoder *d)
{
    const int container = d->header.format & SF_FORMAT_TYPEMASK;
    return container == SF_FORMAT_WAV || container == SF_FORMAT_WAVEX;
}

static gw_status start_ffmpeg(gw_audio_decoder *d, gw_error *err)
{
    d->ffmpeg = (gw_ffmpeg){
        .form = d->form, .cancel = d->cancel, .user = d->user, .overruns_wav = d->form.channels && is_wav(d)};
    if (!d->is_pipe)
        (void)lseek(d->descriptor, 0, SEEK_SET);
    const gw_status status = gw_ffmpeg_start(&d->ffmpeg, d->descriptor, d->is_pipe, err);
    if (status == GW_OK)
        d->form = d->ffmpeg.form;
    else
        gw_ffmpeg_close(&d->ffmpeg);
    return status;
}

static gw_status examine(gw_audio_decoder *d, gw_error *err)
{
    struct stat file;
    if (fstat(d->descriptor, &file) != 0 || (fcntl(d->descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY)
        return GW_FAIL(err, GW_BAD_FILE, "is not open for reading");
    if (S_ISDIR(file.st_mode))
        return GW_FAIL(err, GW_BAD_FILE, "is a folder: name the audio files in it");
    if (isatty(d->descriptor))
        return GW_FAIL(err, GW_BAD_FILE, "is a terminal: name an audio file, or pipe one in");
    d->is_pipe = !S_ISREG(file.st_mode) || lseek(d->descriptor, 0, SEEK_CUR) != 0;
    d->file_bytes = file.st_size;
    if (!d->is_pipe && file.st_size == 0)
        return GW_FAIL(err, GW_BAD_FILE, "is empty (0 bytes)");
    if (gw_is_lfs_pointer(d->descriptor, (size_t)file.st_size))
        return GW_FAIL(err, GW_BAD_FILE, "is a Git LFS pointer, not audio: run git lfs pull");
    return GW_OK;
}

gw_status gw_audio_decoder_open(gw_audio_decoder *d, gw_error *err)
{
    GW_TRY(examine(d, err));
    if (!d->is_pipe)
        GW_TRY(try_sndfile(d, err));
    const gw_status status = d->file ? GW_OK : start_ffmpeg(d, err);
    if (status != GW_UNSUPPORTED)
        return status;
    if (d->is_pipe)
        GW_TRY(try_sndfile(d, err));
    return d->file ? GW_OK
                   : GW_FAIL(err, GW_UNSUPPORTED, "is not in a form that libsndfile reads%s: if it is audio, %s",
                             d->is_pipe ? " from a pipe" : "", INSTALL_FFMPEG);
}

typedef struct chunk_header {
    char name[4];
    uint32_t size;
} chunk_header;

/* A WAV chunk is a name of four characters and a size that fits in the file; or a tagger has appended ID3. */
static bool chunk_starts_at(const gw_audio_decoder *d, int64_t offset)
{
    chunk_header chunk;
    if (pread(d->descriptor, &chunk, sizeof chunk, offset) != sizeof chunk || memcmp(chunk.name, "ID3", 3) == 0)
        return true;
    for (size_t i = 0; i < sizeof chunk.name; i++)
        if (chunk.name[i] < ' ' || chunk.name[i] > '~')
            return false;
    return le32toh(chunk.size) <= d->file_bytes - offset;
}

/* libsndfile stops at damage; at the length in the header, which is out of date in a file that was never closed, and a
 * guess in some MP3 files; and at the end of the first of several files that were joined. */
static bool stopped_early(const gw_audio_decoder *d)
{
    enum { TAG_BYTES = 4096 };
    const int container = d->header.format & SF_FORMAT_TYPEMASK;
    const int64_t offset = lseek(d->descriptor, 0, SEEK_CUR);
    if (d->sf.error(d->file) != 0)
        return true;
    if (d->is_pipe || d->file_bytes - offset <= TAG_BYTES)
        return false;
    if (is_wav(d))
        return !chunk_starts_at(d, offset) &&
               !chunk_starts_at(d, offset + 1); /* after an odd size, a byte of padding */
    return container == SF_FORMAT_MPEG || container == SF_FORMAT_OGG || container == SF_FORMAT_FLAC || d->frames == 0;
}

/* libsndfile corrects a header's size, and says so only in its log. */
static bool was_shortened(const char *log, const char *field)
{
    /* Programs that write to a pipe put about 2 or 4 GiB where the size belongs. */
    enum { LEAST_PLACEHOLDER = 0x7F000000 };
    static const char correction[] = " (should be ";
    const char *line = strstr(log, field);
    if (!line)
        return false;
    char *rest;
    const long long promised = strtoll(line + strlen(field), &rest, 10);
    return promised < LEAST_PLACEHOLDER && strncmp(rest, correction, strlen(correction)) == 0 &&
           strtoll(rest + strlen(correction), NULL, 10) < promised;
}

static bool is_cut_short(const gw_audio_decoder *d)
{
    /* Those of WAV and CAF, AIFF, AU, W64 and RF64. */
    static const char *const sizes[] = {"\ndata : ", " SSND : ", " Data Size   : ", "\nriff : ", " Riff size : "};
    if (d->is_pipe || (d->header.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_MPEG)
        return false;
    char log[4096] = "";
    (void)d->sf.command(d->file, SFC_GET_LOG_INFO, log, sizeof log);
    for (size_t i = 0; i < GW_COUNT(sizes); i++)
        if (was_shortened(log, sizes[i]))
            return true;
    return (double)d->frames / d->form.sample_rate < d->form.duration - 1;
}

/* As where WAV or AIFF files were joined end to end. Both readers stop before it. */
static void check_for_second_file(gw_audio_decoder *d)
{
    struct {
        chunk_header chunk;
        char form[4]; /* differs in the further parts of a large AVI file, which are read */
    } first, second;
    if (d->is_pipe || pread(d->descriptor, &first, sizeof first, 0) != sizeof first)
        return;
    const bool is_riff = memcmp(first.chunk.name, "RIFF", 4) == 0;
    const int64_t end = (int64_t)sizeof first.chunk + (is_riff ? le32toh(first.chunk.size) : be32toh(first.chunk.size));
    if ((is_riff || memcmp(first.chunk.name, "FORM", 4) == 0) &&
        pread(d->descriptor, &second, sizeof second, end) == sizeof second &&
        memcmp(second.chunk.name, first.chunk.name, 4) == 0 && memcmp(second.form, first.form, 4) == 0)
        gw_error_set(&d->damage, "holds a second file after %.1f s, which is not read: name the files apart",
                     (double)d->frames / d->form.sample_rate);
}

static void check_sndfile_end(gw_audio_decoder *d)
{
    if (is_cut_short(d))
        gw_error_set(&d->damage, "is cut short: it ends after %.1f s, and its header promises more",
                     (double)d->frames / d->form.sample_rate);
    else
        check_for_second_file(d);
}

static void check_ffmpeg_end(gw_audio_decoder *d)
{
    const gw_ffmpeg *f = &d->ffmpeg;
    if (f->complaint[0])
        gw_error_set(&d->damage, "is damaged or cut short, so some sound may be missing (ffmpeg: %s)", f->complaint);
    else if (f->doubtful_seconds > 0)
        gw_error_set(&d->damage,
                     "has times that jump by %.1f s and back, past its end or past %d hours: later cues may be off",
                     f->doubtful_seconds, GW_MAX_FILLED_SECONDS / 3600);
    else
        check_for_second_file(d);
}

/* Lets ffmpeg go on from where libsndfile has stopped. `scratch` holds `capacity` frames. */
static gw_status hand_over(gw_audio_decoder *d, float *scratch, size_t capacity, gw_error *err)
{
    const gw_status status = d->is_pipe ? GW_UNSUPPORTED : start_ffmpeg(d, err);
    if (status == GW_UNSUPPORTED) {
        gw_error_set(&d->damage, "only the first %.1f s could be read; for the rest, " INSTALL_FFMPEG,
                     (double)d->frames / d->form.sample_rate);
        return GW_OK;
    }
    GW_TRY(status);
    for (size_t count = 1; count > 0 && d->ffmpeg.frames < d->frames;) {
        const size_t wanted = (size_t)gw_min((int64_t)capacity, d->frames - d->ffmpeg.frames);
        GW_TRY(gw_ffmpeg_read(&d->ffmpeg, scratch, wanted, &count, err));
    }
    return GW_OK;
}

gw_status gw_audio_decoder_read(gw_audio_decoder *d, float *frames, size_t capacity, size_t *count, gw_error *err)
{
    *count = 0;
    if (d->file) {
        /* Asked for more than there is, it would read on past the samples' end. */
        const sf_count_t wanted = gw_min((int64_t)capacity, d->header.frames - d->frames);
        *count = (size_t)gw_max(d->sf.readf_float(d->file, frames, wanted), 0);
        d->frames += (int64_t)*count;
        if (*count == capacity && d->sf.error(d->file) == 0)
            return GW_OK;
        const bool early = stopped_early(d);
        if (!early)
            check_sndfile_end(d);
        /* A block with an error may hold silence in place of samples. */
        if (d->sf.error(d->file) != 0 && *count == capacity) {
            d->frames -= (int64_t)*count;
            *count = 0;
        }
        close_file(d);
        frames += *count * (size_t)d->form.channels;
        if (early)
            GW_TRY(hand_over(d, frames, capacity - *count, err));
    }
    if (!d->ffmpeg.started)
        return GW_OK;
    size_t more;
    const gw_status status = gw_ffmpeg_read(&d->ffmpeg, frames, capacity - *count, &more, err);
    *count += more;
    d->frames += (int64_t)more;
    if (status == GW_OK && *count < capacity)
        check_ffmpeg_end(d);
    return status;
}

void gw_audio_decoder_close(gw_audio_decoder *d)
{
    close_file(d);
    gw_ffmpeg_close(&d->ffmpeg);
}
