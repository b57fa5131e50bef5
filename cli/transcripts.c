#include "transcripts.h"

#include "formats/file.h"
#include "stems.h"
#include "utf8.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* One recording in one format. */
typedef struct sheet {
    gw_subtitles *subtitles;
    output file; /* in --output-dir; it is open if it has a name */
    gw_path path;
} sheet;

typedef struct transcript {
    sheet *sheets; /* from its first text until its last is written */
    bool has_heading, ended;
} transcript;

struct transcripts {
    const options *opts;
    const transcription_flags *flags;
    output *out;
    gw_arena memory;
    const char **stems;
    transcript *all;
    size_t turn; /* on the one output, the first that is not written to its end */
    bool out_has_text;
};

static gw_status make_folder(const char *folder, gw_error *err)
{
    gw_path path;
    GW_TRY(gw_path_join(folder, "x", &path, err));
    bool made = true;
    for (char *slash = path.text; made && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        made = gw_is_folder(path.text) || mkdir(path.text, 0777) == 0 || gw_is_folder(path.text);
        *slash = '/';
    }
    if (!made || access(folder, W_OK | X_OK) != 0)
        return GW_FAIL(err, GW_BAD_FILE, "cannot write in %s: %s", folder, strerror(errno == EEXIST ? ENOTDIR : errno));
    return GW_OK;
}

gw_status transcripts_open(const options *opts, output *out, transcripts **opened, gw_error *err)
{
    transcripts *t = *opened = gw_alloc(1, sizeof *t);
    if (!t)
        return GW_OUT_OF_MEMORY(err);
    *t = (transcripts){.opts = opts, .flags = &opts->transcription, .out = out};
    t->all = gw_arena_alloc(&t->memory, opts->audio.count, sizeof *t->all);
    if (!t->all)
        return GW_OUT_OF_MEMORY(err);
    if (!t->flags->folder) {
        for (size_t i = 0; i < opts->audio.count; i++)
            GW_TRY(output_spare_input(out, opts->audio.items[i], err));
        return GW_OK;
    }
    GW_TRY(make_folder(t->flags->folder, err));
    t->stems = distinct_stems(&opts->audio, &t->memory);
    return t->stems ? GW_OK : GW_OUT_OF_MEMORY(err);
}

static gw_status open_file(const transcripts *t, size_t recording, const char *format, sheet *s, gw_error *err)
{
    gw_path name;
    (void)snprintf(name.text, sizeof name.text, "%s.%s", t->stems[recording], strcmp(format, "text") ? format : "txt");
    GW_TRY(gw_path_join(t->flags->folder, name.text, &s->path, err));
    GW_TRY(output_open(&s->file, s->path.text, t->opts->audio.items[recording], err));
    return output_publish(&s->file, err);
}

static gw_status begin(transcripts *t, size_t recording, gw_error *err)
{
    if (t->all[recording].sheets)
        return GW_OK;
    sheet *sheets = t->all[recording].sheets = gw_alloc(t->flags->format_count, sizeof *sheets);
    if (!sheets)
        return GW_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < t->flags->format_count; i++) {
        gw_subtitles_desc desc = t->flags->formats[i];
        desc.file = t->opts->audio.items[recording];
        GW_TRY(gw_subtitles_create(&desc, &sheets[i].subtitles, err));
        if (t->stems)
            GW_TRY(open_file(t, recording, desc.format, &sheets[i], err));
    }
    return GW_OK;
}

static void release(const transcripts *t, transcript *one)
{
    for (size_t i = 0; one->sheets && i < t->flags->format_count; i++) {
        gw_subtitles_destroy(one->sheets[i].subtitles);
        if (one->sheets[i].file.name)
            output_close(&one->sheets[i].file);
    }
    gw_free(one->sheets);
    one->sheets = NULL;
}

static gw_status pass_on(sheet *s, output *out, gw_error *err)
{
    output_text(out, gw_subtitles_take(s->subtitles, NULL));
    return output_flush(out, err);
}

static void write_heading(transcripts *t)
{
    const char *path = t->opts->audio.items[t->turn];
    gw_path shown;
    utf8_excerpt(path, strlen(path), sizeof shown.text, shown.text, sizeof shown.text);
    output_printf(t->out, "%s==> %s <==\n", t->out_has_text ? "\n" : "", shown.text);
}

/* Later recordings keep their text until their turn. */
static gw_status write_in_turn(transcripts *t, gw_error *err)
{
    for (; t->turn < t->opts->audio.count; t->turn++) {
        transcript *one = &t->all[t->turn];
        if (one->sheets) {
            if (!one->has_heading && t->opts->audio.count > 1 && t->flags->format != TRANSCRIPT_JSONL)
                write_heading(t);
            one->has_heading = t->out_has_text = true;
            GW_TRY(output_publish(t->out, err));
            GW_TRY(pass_on(one->sheets, t->out, err));
        }
        if (!one->ended)
            break;
        release(t, one);
    }
    return GW_OK;
}

gw_status transcripts_add(transcripts *t, const gw_segment *segment, gw_error *err)
{
    GW_TRY(begin(t, segment->recording, err));
    for (size_t i = 0; i < t->flags->format_count; i++) {
        sheet *s = &t->all[segment->recording].sheets[i];
        GW_TRY(gw_subtitles_add(s->subtitles, segment, err));
        if (t->stems)
            GW_TRY(pass_on(s, &s->file, err));
    }
    return t->stems ? GW_OK : write_in_turn(t, err);
}

gw_status transcripts_finish(transcripts *t, const gw_recording_summary *summary, gw_error *err)
{
    transcript *one = &t->all[summary->recording];
    if (summary->status == GW_OK)
        GW_TRY(begin(t, summary->recording, err));
    for (size_t i = 0; one->sheets && i < t->flags->format_count; i++) {
        sheet *s = &one->sheets[i];
        GW_TRY(gw_subtitles_finish(s->subtitles, summary, err));
        if (t->stems)
            GW_TRY(pass_on(s, &s->file, err));
        if (t->stems && summary->status == GW_OK)
            GW_TRY(output_commit(&s->file, err));
    }
    one->ended = true;
    if (!t->stems)
        return write_in_turn(t, err);
    release(t, one);
    return GW_OK;
}

void transcripts_close(transcripts *t)
{
    if (!t)
        return;
    for (size_t i = 0; t->all && i < t->opts->audio.count; i++)
        release(t, &t->all[i]);
    gw_arena_release(&t->memory);
    gw_free(t);
}
