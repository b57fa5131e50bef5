#include "stream.h"

#include "base/memory.h"
#include "console.h"
#include "records.h"
#include "utf8.h"

#include <ctype.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Enough to fill many GPU batches, and little beside a model. */
enum { CHUNK_INPUTS = 4096, CHUNK_TEXT_BYTES = 4 << 20 };

/* How long a chunk waits, in all, for a pipe to bring more. */
static const double patience_seconds = 0.01;

struct stream {
    const options *opts;
    output *out;
    records file;
    chunk_fn consume;
    void *user;

    gw_input inputs[CHUNK_INPUTS];
    size_t count, text_bytes;
    gw_arena texts;
    double waited;

    int64_t done;
    double started, fraction_before, fraction_after; /* of the file, around this chunk */
    bool typed;                                      /* a bar would get in the way of someone typing */
};

static gw_status check_arguments(const char *flag_name, const string_list *texts, gw_error *err)
{
    for (size_t i = 0; i < texts->count; i++)
        if (utf8_valid_size(texts->items[i], strlen(texts->items[i])) < strlen(texts->items[i]))
            return GW_FAIL(err, GW_INVALID, "%s number %zu is not valid UTF-8: set the terminal to UTF-8", flag_name,
                           i + 1);
    return GW_OK;
}

gw_status stream_open(const options *opts, output *out, stream **opened, gw_error *err)
{
    stream *s = *opened = gw_alloc(1, sizeof *s);
    if (!s)
        return GW_OUT_OF_MEMORY(err);
    s->opts = opts;
    s->out = out;
    GW_TRY(check_arguments("--text", &opts->texts, err));
    GW_TRY(check_arguments("--pair", &opts->pairs, err));
    if (!opts->file)
        return GW_OK;
    GW_TRY(records_open(&s->file, opts->file, opts->input_format, opts->field, opts->pair_field, err));
    s->typed = isatty(s->file.in.descriptor);
    return GW_OK;
}

void stream_close(stream *s)
{
    if (!s)
        return;
    records_close(&s->file);
    gw_arena_release(&s->texts);
    gw_free(s);
}

static void show_progress(void *user, int64_t done, int64_t total)
{
    const stream *s = user;
    if (s->typed || total == 0)
        return;
    double fraction = s->fraction_before + (s->fraction_after - s->fraction_before) * (double)done / (double)total;
    int64_t inputs = s->done + done;
    console_progress(s->fraction_after < 0 ? -1 : fraction, "%lld input%s, %.0f a second", (long long)inputs,
                     plural(inputs), (double)inputs / (seconds_now() - s->started));
}

/* The library blames "input 7" of its request, which is only a chunk of ours. */
static void count_from(int64_t first, gw_error *err)
{
    static const char *const nouns[] = {"input ", "document "};
    for (size_t i = 0; err && i < GW_COUNT(nouns); i++) {
        size_t length = strlen(nouns[i]);
        if (strncmp(err->reason, nouns[i], length) != 0 || !isdigit((unsigned char)err->reason[length]))
            continue;
        const gw_error original = *err;
        char *cause;
        long long index = first + strtoll(original.reason + length, &cause, 10);
        if (*cause == ':')
            gw_error_set(err, "%s%lld%s", nouns[i], index, cause);
    }
}

static gw_status finish_chunk(stream *s, gw_error *err)
{
    if (s->count == 0)
        return GW_OK;
    gw_request request;
    gw_request_init(&request, sizeof request);
    request.inputs = s->inputs;
    request.count = s->count;
    request.prompt = s->opts->prompt;
    request.prompt_name = s->opts->prompt_name;
    request.max_tokens = s->opts->max_tokens;
    request.progress = show_progress;
    request.user = s;
    s->fraction_before = s->fraction_after;
    s->fraction_after = lines_fraction(&s->file.in);
    s->count = s->text_bytes = 0;
    s->waited = 0;
    gw_status status = s->consume(s->user, &request, s->done, err);
    if (status != GW_OK) {
        count_from(s->done, err);
        return status;
    }
    s->done += (int64_t)request.count;
    gw_arena_release(&s->texts);
    return output_flush(s->out, err);
}

/* A slow writer gets the answers to what it has sent. */
static gw_status answer_if_idle(void *user, gw_error *err)
{
    stream *s = user;
    if (s->count == 0)
        return GW_OK;
    double before = seconds_now();
    int milliseconds = (int)gw_max((int64_t)((patience_seconds - s->waited) * 1000), 0);
    int ready = poll(&(struct pollfd){.fd = s->file.in.descriptor, .events = POLLIN}, 1, milliseconds);
    s->waited += seconds_now() - before;
    return ready > 0 ? GW_OK : finish_chunk(s, err);
}

/* `pair.text` is NULL for a single text. */
static gw_status add_input(stream *s, span text, span pair, gw_error *err)
{
    gw_input input = {.text = gw_arena_copy(&s->texts, text.text, text.size),
                      .text_size = text.size,
                      .pair = pair.text ? gw_arena_copy(&s->texts, pair.text, pair.size) : NULL,
                      .pair_size = pair.size};
    if (!input.text || (pair.text && !input.pair))
        return GW_OUT_OF_MEMORY(err);
    s->inputs[s->count++] = input;
    s->text_bytes += text.size + pair.size;
    return s->count == CHUNK_INPUTS || s->text_bytes >= CHUNK_TEXT_BYTES ? finish_chunk(s, err) : GW_OK;
}

static gw_status add_arguments(stream *s, size_t from, size_t to, gw_error *err)
{
    for (size_t i = from; i < to; i++) {
        const char *text = s->opts->texts.items[i], *pair = s->opts->pairs.count ? s->opts->pairs.items[i] : NULL;
        GW_TRY(add_input(s, (span){text, strlen(text)}, (span){pair, pair ? strlen(pair) : 0}, err));
    }
    return GW_OK;
}

static gw_status add_file(stream *s, gw_error *err)
{
    s->file.in.before_read = answer_if_idle;
    s->file.in.user = s;
    for (;;) {
        bool found;
        gw_status status = records_next(&s->file, &found, err);
        /* Whoever reads a pipe gets every result up to the bad record, wherever the chunks fall. */
        if (status != GW_OK && !s->out->temporary)
            (void)finish_chunk(s, NULL);
        if (status != GW_OK || !found)
            return status;
        GW_TRY(add_input(s, s->file.values[0], s->file.values[1], err));
    }
}

gw_status stream_run(stream *s, chunk_fn consume, void *user, gw_error *err)
{
    s->consume = consume;
    s->user = user;
    s->started = seconds_now();
    GW_TRY(add_arguments(s, 0, s->opts->texts_before_file, err));
    if (s->opts->file)
        GW_TRY(add_file(s, err));
    GW_TRY(add_arguments(s, s->opts->texts_before_file, s->opts->texts.count, err));
    GW_TRY(finish_chunk(s, err));
    console_clear_progress();
    return GW_OK;
}
