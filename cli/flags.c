/* Which flags there are, and the rules between them. */
#include "options.h"

#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { ALL = READS_TEXTS | BENCH | INFO, RUNS_TEXTS = EMBED | CLASSIFY | RERANK | GENERATE };

#define AT(member) offsetof(options, member)

const flag flags[] = {
    {"--text", NULL, "T", STRINGS, READS_TEXTS, AT(texts), "an input; may be repeated"},
    {"--pair", NULL, "T", STRINGS, CLASSIFY | TOKENIZE, AT(pairs), "the second text of a pair; one for each --text"},
    {"--query", NULL, "Q", STRING, RERANK, AT(query), "what the inputs are ranked for (required)"},
    {"--top-k", NULL, "N", NUMBER, RERANK, AT(top_k), "keep the N best"},
    {"--field", NULL, "NAME", STRING, READS_TEXTS, AT(field), "the key or column with the text (default: text)"},
    {"--pair-field", NULL, "NAME", STRING, CLASSIFY | TOKENIZE, AT(pair_field), "the one with a pair's second text"},
    {"--input-format", NULL, "text|jsonl|csv|tsv", CHOICE, READS_TEXTS, AT(input_format),
     "default: by FILE's extension, else text"},
    {"--prompt", NULL, "P", STRING, EMBED | GENERATE, AT(prompt), "put P before each text"},
    {"--prompt-name", NULL, "NAME", STRING, EMBED, AT(prompt_name), "use one of the model's named prompts"},
    {"--max-tokens", NULL, "N", NUMBER, RUNS_TEXTS, AT(max_tokens),
     "truncate there (default: the model's limit; for generate, never)"},
    {"--batch", NULL, "N[,N...]", NUMBERS, BENCH | INFO, AT(batches), "sequences in a request (default: 1)"},
    {"--length", NULL, "N[,N...]", NUMBERS, BENCH | INFO, AT(lengths), "tokens in a sequence (default: 128)"},
    {"--runs", NULL, "N", NUMBER, BENCH, AT(runs), "timed requests a size (default: a second's worth)"},
    {"--format", NULL, "text|jsonl|npy", CHOICE, READS_TEXTS | BENCH, AT(format),
     "default: by -o's extension, else text; npy is for embed"},
    {"--output", "-o", "FILE", STRING, ALL, AT(output), "write there, and replace it only on success"},
    {"--device", NULL, "auto|cpu|cuda[:N]", STRING, ALL, AT(device), "default: auto, a GPU if there is one"},
    {"--dtype", NULL, "auto|fp32|fp16|bf16|fp8", CHOICE, ALL & ~TOKENIZE, AT(dtype),
     "default: fp32 on a CPU, 16 bits on a GPU; fp8 rounds the weights"},
    {"--threads", NULL, "N", NUMBER, ALL, AT(threads), "the most CPU threads to use (default: all)"},
    {"--batch-tokens", NULL, "N", NUMBER, RUNS_TEXTS | BENCH, AT(batch_tokens), "tokens in a batch; bounds memory"},
    {"--revision", NULL, "REV", STRING, ALL, AT(revision), "a hub model's branch, tag or commit (default: main)"},
    {"--refresh", NULL, NULL, SWITCH, ALL, AT(refresh), "ask the hub for a newer commit of a cached model"},
    {"--quiet", "-q", NULL, SWITCH, ALL, AT(quiet), "no progress bars"},
    {"--help", "-h", NULL, SWITCH, ALL, AT(help), "show this help"},
    {"--version", NULL, NULL, SWITCH, ALL, AT(version), "show the version"},
    {0},
};

gw_dtype options_dtype(const options *opts)
{
    static const gw_dtype by_choice[] = {GW_DTYPE_AUTO, GW_DTYPE_AUTO, GW_F32, GW_F16, GW_BF16, GW_E4M3};
    return by_choice[opts->dtype];
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = path ? strrchr(path, '.') : NULL;
    return dot && strcasecmp(dot, extension) == 0;
}

static bool named_json_lines(const char *path)
{
    return has_extension(path, ".jsonl") || has_extension(path, ".ndjson");
}

static int input_format_of(const char *path)
{
    if (named_json_lines(path) || has_extension(path, ".json"))
        return INPUT_JSONL;
    if (has_extension(path, ".csv"))
        return INPUT_CSV;
    return has_extension(path, ".tsv") || has_extension(path, ".tab") ? INPUT_TSV : INPUT_TEXT;
}

static gw_status settle_input(options *opts, gw_error *err)
{
    const char *field_flag = opts->field ? "--field" : opts->pair_field ? "--pair-field" : NULL;
    if (!opts->file && opts->texts.count == 0)
        opts->file = "-";
    if (!opts->file && (field_flag || opts->input_format))
        return GW_FAIL(err, GW_INVALID, "%s applies to a FILE, not to --text",
                       field_flag ? field_flag : "--input-format");
    if (!opts->input_format)
        opts->input_format = input_format_of(opts->file);
    if (field_flag && opts->input_format == INPUT_TEXT)
        return GW_FAIL(err, GW_INVALID,
                       "%s needs records, but the input is read as a text a line: add --input-format jsonl, csv or tsv",
                       field_flag);
    if (opts->pairs.count && opts->pairs.count != opts->texts.count)
        return GW_FAIL(err, GW_INVALID, "found %zu --text and %zu --pair: give a --pair for each --text",
                       opts->texts.count, opts->pairs.count);
    if (!opts->field)
        opts->field = "text";
    return GW_OK;
}

static gw_status settle_output(options *opts, gw_error *err)
{
    static const char *const not_written[] = {".json", ".csv", ".tsv", ".npz", ".parquet"};
    if (opts->output && strcmp(opts->output, "-") == 0)
        opts->output = NULL;
    if (opts->output && !opts->output[0])
        return GW_FAIL(err, GW_INVALID, "-o needs a file name");
    int named = has_extension(opts->output, ".npy") ? OUTPUT_NPY : named_json_lines(opts->output) ? OUTPUT_JSONL : 0;
    if (named && opts->format && named != opts->format)
        return GW_FAIL(err, GW_INVALID, "--format contradicts the extension of %s: change one of them", opts->output);
    for (size_t i = 0; i < GW_COUNT(not_written); i++)
        if (!opts->format && has_extension(opts->output, not_written[i]))
            return GW_FAIL(err, GW_INVALID, "%s files are not written: use .jsonl%s, or choose a --format",
                           not_written[i], opts->command->bit == EMBED ? " or .npy" : "");
    if (!opts->format)
        opts->format = named ? named : OUTPUT_TEXT;
    if (opts->format == OUTPUT_NPY && opts->command->bit != EMBED)
        return GW_FAIL(err, GW_INVALID, "only embed writes npy");
    if (opts->format == OUTPUT_JSONL && opts->command->bit == INFO)
        return GW_FAIL(err, GW_INVALID, "info writes text only");
    if (opts->format == OUTPUT_NPY && !opts->output && isatty(STDOUT_FILENO))
        return GW_FAIL(err, GW_INVALID, "npy is binary, and standard output is a terminal: add -o FILE.npy");
    return GW_OK;
}

static gw_status check_device(const options *opts, gw_error *err)
{
    const char *device = opts->device;
    if (!device || strcmp(device, "auto") == 0 || strcmp(device, "cpu") == 0)
        return GW_OK;
    bool numbered = strncmp(device, "cuda:", 5) == 0 && device[5] && !device[5 + strspn(device + 5, "0123456789")];
    if (!numbered && strcmp(device, "cuda") != 0)
        return GW_FAIL(err, GW_INVALID, "--device takes auto, cpu, cuda or cuda:N, not '%s'", device);
    if (opts->command->bit == TOKENIZE)
        return GW_FAIL(err, GW_INVALID, "--device %s does not apply to tokenize, which runs on the CPU", device);
    return GW_OK;
}

gw_status options_settle(options *opts, gw_error *err)
{
    unsigned bit = opts->command->bit;
    if (!opts->model && bit != INFO)
        return GW_FAIL(err, GW_INVALID, "%s needs a MODEL: a folder, or a name on the Hugging Face hub",
                       opts->command->name);
    if (!opts->model &&
        (opts->dtype || opts->threads || opts->revision || opts->refresh || opts->batches.count || opts->lengths.count))
        return GW_FAIL(err, GW_INVALID, "--dtype, --threads, --revision, --refresh, --batch and --length need a MODEL");
    if (bit == RERANK && !opts->query)
        return GW_FAIL(err, GW_INVALID, "rerank needs --query");
    if (opts->prompt && opts->prompt_name)
        return GW_FAIL(err, GW_INVALID, "give --prompt or --prompt-name, not both");
    GW_TRY(check_device(opts, err));
    if (bit & READS_TEXTS)
        GW_TRY(settle_input(opts, err));
    return settle_output(opts, err);
}
