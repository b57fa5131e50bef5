/* A model folder's tokenizer, put together as transformers' AutoTokenizer does it. */
#include "formats/file.h"
#include "text/families.h"
#include "text/files.h"
#include "text/stages.h"

#include <stdlib.h>

static const char *const sentencepiece_files[] = {"spiece.model", "sentencepiece.bpe.model", "sentencepiece.model",
                                                  "tokenizer.model", "spm.model"};

static const char *const role_keys[GW_ROLE_COUNT] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                     "pad_token", "cls_token", "mask_token"};

/* A file of the folder. Its tree is NULL where it is absent. */
typedef struct document {
    gw_path path;
    json_object *json;
} document;

typedef struct folder {
    const char *dir;
    document tokenizer, settings, model_config, special_tokens, added_tokens;
    const char *class_name;
    const gw_family *family; /* NULL: tokenizer.json is taken as it is */
    json_object *family_stages;
    gw_added_list added;
    gw_span roles[GW_ROLE_COUNT];
} folder;

static const char *sentencepiece_file(const char *dir)
{
    for (size_t i = 0; i < GW_COUNT(sentencepiece_files); i++)
        if (gw_folder_has(dir, sentencepiece_files[i]))
            return sentencepiece_files[i];
    return NULL;
}

bool gw_tokenizer_present(const char *dir)
{
    return gw_folder_has(dir, "tokenizer.json") || gw_folder_has(dir, "vocab.txt") ||
           gw_folder_has(dir, "vocab.json") || gw_folder_has(dir, "merges.txt") || sentencepiece_file(dir);
}

static gw_status load_optional(const folder *f, const char *name, document *out, gw_error *err)
{
    GW_TRY(gw_path_join(f->dir, name, &out->path, err));
    if (!gw_file_exists(out->path.text))
        return GW_OK;
    return gw_json_load(out->path.text, GW_CONFIG_MAX_BYTES, json_type_object, &out->json, err);
}

static gw_status get_name(const document *d, const char *key, const char **out, gw_error *err)
{
    return gw_blame(gw_json_get_string(d->json, key, GW_OPTIONAL, out, err), d->path.text, err);
}

static gw_status find_family(folder *f, gw_error *err)
{
    const char *model_type = NULL;
    GW_TRY(load_optional(f, "tokenizer_config.json", &f->settings, err));
    GW_TRY(load_optional(f, "config.json", &f->model_config, err));
    GW_TRY(get_name(&f->model_config, "model_type", &model_type, err));
    GW_TRY(get_name(&f->model_config, "tokenizer_class", &f->class_name, err));
    GW_TRY(get_name(&f->settings, "tokenizer_class", &f->class_name, err));
    f->family = gw_family_find(f->class_name, model_type);
    return GW_OK;
}

#define REMEDY "write one with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"

static gw_status load_older_files(const folder *f, gw_subword_tables *tables, gw_error *err)
{
    gw_path path;
    if (!gw_tokenizer_present(f->dir))
        return GW_FAIL(err, GW_BAD_FILE, "%s has no tokenizer: no tokenizer.json, vocab.txt or vocab.json", f->dir);
    if (f->family && f->family->kind == GW_WORDPIECE) {
        GW_TRY(gw_path_join(f->dir, "vocab.txt", &path, err));
        return gw_load_vocab_txt(path.text, tables, err);
    }
    if (f->family && f->family->kind == GW_BPE) {
        GW_TRY(gw_path_join(f->dir, "vocab.json", &path, err));
        GW_TRY(gw_load_vocab_json(path.text, tables, err));
        GW_TRY(gw_path_join(f->dir, "merges.txt", &path, err));
        return gw_load_merges_txt(path.text, tables, err);
    }
    if (sentencepiece_file(f->dir))
        return GW_FAIL(err, GW_UNSUPPORTED, "%s has the SentencePiece file %s, but no tokenizer.json; " REMEDY, f->dir,
                       sentencepiece_file(f->dir));
    return GW_FAIL(err, GW_UNSUPPORTED, "%s has no tokenizer.json, which its tokenizer class (%s) needs; " REMEDY,
                   f->dir, f->class_name ? f->class_name : "not named");
}

static gw_status load_tables(folder *f, gw_subword_tables *tables, gw_error *err)
{
    document *d = &f->tokenizer;
    GW_TRY(gw_path_join(f->dir, "tokenizer.json", &d->path, err));
    if (!gw_file_exists(d->path.text))
        return load_older_files(f, tables, err);
    gw_rounding rounding = f->family && f->family->kind == GW_UNIGRAM ? GW_ROUND_LIKE_PYTHON : GW_ROUND_LIKE_TOKENIZERS;
    GW_TRY(gw_load_tokenizer_json(d->path.text, rounding, &d->json, tables, err));
    /* The class would make nonsense of another kind of model. Reading the file as it is also reports a bad type. */
    gw_subwords_kind kind;
    if (f->family && (gw_subwords_kind_of(gw_json_member(d->json, "model"), tables, &kind, NULL) != GW_OK ||
                      kind != f->family->kind))
        f->family = NULL;
    return GW_OK;
}

/* The document whose `key` counts: special_tokens_map.json, where it was read, overrides the settings. */
static const document *source_of(const folder *f, const char *key)
{
    return f->special_tokens.json && json_object_object_get_ex(f->special_tokens.json, key, NULL) ? &f->special_tokens
                                                                                                  : &f->settings;
}

static gw_status add_special(json_object *json, gw_added_list *specials, gw_error *err)
{
    gw_added_token token;
    GW_TRY(gw_added_token_read(json, true, &token, err));
    token.special = true;
    return gw_added_list_add(specials, token, err);
}

static gw_status read_role(folder *f, gw_role role, gw_added_list *specials, gw_error *err)
{
    const document *d = source_of(f, role_keys[role]);
    json_object *json = NULL;
    if (d->json && json_object_object_get_ex(d->json, role_keys[role], &json)) {
        if (!json)
            return GW_OK;
        GW_TRY(gw_blame(gw_blame(add_special(json, specials, err), role_keys[role], err), d->path.text, err));
    } else if (f->family && f->family->default_tokens[role]) {
        gw_added_token token = {.content = gw_span_of(f->family->default_tokens[role]), .special = true};
        GW_TRY(gw_added_list_add(specials, token, err));
    } else {
        return GW_OK;
    }
    f->roles[role] = specials->items[specials->count - 1].content;
    return GW_OK;
}

static bool names_own_token(const char *key, const json_object *value)
{
    size_t length = strlen(key), suffix = strlen("_token");
    for (size_t role = 0; role < GW_ROLE_COUNT; role++)
        if (strcmp(key, role_keys[role]) == 0)
            return false;
    return length > suffix && strcmp(key + length - suffix, "_token") == 0 &&
           (json_object_is_type(value, json_type_string) || gw_json_member(value, "content"));
}

/* The values of an object of tokens, or those of the settings that name a token of the model's own. */
static gw_status add_special_members(json_object *object, bool all, gw_added_list *specials, gw_error *err)
{
    if (!json_object_is_type(object, json_type_object))
        return GW_OK;
    json_object_iter member;
    json_object_object_foreachC(object, member)
    {
        if (all || names_own_token(member.key, member.val))
            GW_TRY(gw_blame(add_special(member.val, specials, err), member.key, err));
    }
    return GW_OK;
}

static gw_status read_extra_specials(const folder *f, gw_added_list *specials, gw_error *err)
{
    const document *d = &f->settings;
    GW_TRY(gw_blame(add_special_members(d->json, false, specials, err), d->path.text, err));
    json_object *extra = gw_json_member(d->json, "extra_special_tokens");
    GW_TRY(gw_blame(add_special_members(extra, true, specials, err), d->path.text, err));
    if (!extra)
        extra = gw_json_member(d->json, "additional_special_tokens");
    if (!json_object_is_type(extra, json_type_array)) {
        d = &f->special_tokens;
        extra = gw_json_member(d->json, "additional_special_tokens");
    }
    for (size_t i = 0; json_object_is_type(extra, json_type_array) && i < json_object_array_length(extra); i++)
        GW_TRY(gw_blame(add_special(json_object_array_get_idx(extra, i), specials, err), d->path.text, err));
    return GW_OK;
}

/* "added_tokens_decoder": {"0": {"content": ...}} */
static gw_status read_tokens_by_id(json_object *object, gw_added_list *out, gw_error *err)
{
    json_object_iter member;
    json_object_object_foreachC(object, member)
    {
        gw_added_token token;
        GW_TRY(gw_blame(gw_added_token_read(member.val, false, &token, err), "added_tokens_decoder", err));
        char *end;
        long id = strtol(member.key, &end, 10);
        if (end == member.key || *end || id < 0 || id > INT32_MAX)
            return GW_FAIL(err, GW_BAD_FILE, "\"added_tokens_decoder\" has the key \"%s\", which is no id", member.key);
        token.id = (int32_t)id;
        GW_TRY(gw_added_list_add(out, token, err));
    }
    return GW_OK;
}

/* added_tokens.json: {"token": id} */
static gw_status read_ids_by_token(json_object *object, const gw_vocab *specials, gw_added_list *out, gw_error *err)
{
    json_object_iter member;
    json_object_object_foreachC(object, member)
    {
        gw_added_token token = {.content = gw_span_of(member.key)};
        if (gw_utf8_prefix(token.content) != token.content.size)
            return GW_FAIL(err, GW_BAD_FILE, "the token \"%s\" is not UTF-8", member.key);
        token.special = gw_vocab_find(specials, token.content) != GW_NO_ID;
        token.normalized = !token.special;
        GW_TRY(gw_json_get_int32(object, member.key, GW_REQUIRED, 0, INT32_MAX, &token.id, err));
        GW_TRY(gw_added_list_add(out, token, err));
    }
    return GW_OK;
}

static int compare_keys(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* Appends tokens in the order of the ids that the files give them. Of several with one id, the last counts. */
static gw_status add_sorted(const gw_added_list *listed, gw_added_list *out, gw_error *err)
{
    uint64_t *keys = gw_alloc(listed->count, sizeof *keys);
    if (!keys)
        return GW_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < listed->count; i++)
        keys[i] = (uint64_t)listed->items[i].id << 32 | i;
    qsort(keys, listed->count, sizeof *keys, compare_keys);
    gw_status status = GW_OK;
    for (size_t i = 0; status == GW_OK && i < listed->count; i++)
        if (i + 1 == listed->count || keys[i] >> 32 != keys[i + 1] >> 32)
            status = gw_added_list_add(out, listed->items[(uint32_t)keys[i]], err);
    gw_free(keys);
    return status;
}

static gw_status index_contents(const gw_added_list *list, gw_vocab *out, gw_error *err)
{
    for (size_t i = 0; i < list->count; i++)
        gw_vocab_add(out, list->items[i].content, (int32_t)i);
    return gw_vocab_index(out, err);
}

typedef struct token_lists {
    gw_added_list specials, listed;
    gw_vocab special_contents, added_contents;
} token_lists;

static gw_status read_listed_tokens(const folder *f, json_object *by_id, token_lists *lists, gw_error *err)
{
    if (by_id)
        return gw_blame(read_tokens_by_id(by_id, &lists->listed, err), f->settings.path.text, err);
    if (f->added_tokens.json)
        GW_TRY(gw_blame(read_ids_by_token(f->added_tokens.json, &lists->special_contents, &lists->listed, err),
                        f->added_tokens.path.text, err));
    return gw_blame(gw_added_list_read(f->tokenizer.json, &lists->listed, err), f->tokenizer.path.text, err);
}

static gw_status gather_added_tokens(folder *f, token_lists *lists, gw_error *err)
{
    json_object *by_id = NULL;
    GW_TRY(gw_blame(gw_json_get(f->settings.json, "added_tokens_decoder", GW_OPTIONAL, json_type_object, &by_id, err),
                    f->settings.path.text, err));
    if (!by_id) {
        GW_TRY(load_optional(f, "special_tokens_map.json", &f->special_tokens, err));
        GW_TRY(load_optional(f, "added_tokens.json", &f->added_tokens, err));
    }
    for (int role = 0; role < GW_ROLE_COUNT; role++)
        GW_TRY(read_role(f, (gw_role)role, &lists->specials, err));
    size_t named_count = lists->specials.count;
    GW_TRY(read_extra_specials(f, &lists->specials, err));
    GW_TRY(gw_blame(index_contents(&lists->specials, &lists->special_contents, err), f->dir, err));
    GW_TRY(read_listed_tokens(f, by_id, lists, err));

    if (!f->family)
        GW_TRY(gw_blame(gw_added_list_read(f->tokenizer.json, &f->added, err), f->tokenizer.path.text, err));
    GW_TRY(add_sorted(&lists->listed, &f->added, err));
    GW_TRY(gw_blame(index_contents(&f->added, &lists->added_contents, err), f->dir, err));
    for (size_t i = 0; i < lists->specials.count; i++) {
        int32_t place = gw_vocab_find(&lists->added_contents, lists->specials.items[i].content);
        if (place == GW_NO_ID)
            GW_TRY(gw_added_list_add(&f->added, lists->specials.items[i], err));
        else if (i < named_count)
            f->added.items[place].special = true;
    }
    return GW_OK;
}

static gw_status list_added_tokens(folder *f, gw_error *err)
{
    token_lists lists = {0};
    gw_status status = gather_added_tokens(f, &lists, err);
    gw_free(lists.specials.items);
    gw_free(lists.listed.items);
    gw_vocab_release(&lists.special_contents);
    gw_vocab_release(&lists.added_contents);
    return status;
}

/* The only normaliser that a Unigram class keeps. */
static const json_object *find_precompiled(const json_object *normalizer)
{
    json_object *steps = gw_json_member(normalizer, "normalizers");
    for (size_t i = 0; json_object_is_type(steps, json_type_array) && i < json_object_array_length(steps); i++)
        if (gw_json_member(json_object_array_get_idx(steps, i), "precompiled_charsmap"))
            return json_object_array_get_idx(steps, i);
    return gw_json_member(normalizer, "precompiled_charsmap") ? normalizer : NULL;
}

static gw_status choose_recipe(folder *f, gw_recipe *out, gw_error *err)
{
    gw_recipe own = *out = gw_recipe_of(f->tokenizer.json);
    if (!f->family)
        return GW_OK;
    GW_TRY(
        gw_blame(gw_family_describe(f->family, f->settings.json, &f->family_stages, err), f->settings.path.text, err));
    *out = gw_recipe_of(f->family_stages);
    if (f->family->kind == GW_UNIGRAM)
        out->normalizer = find_precompiled(own.normalizer);
    if (!f->family->spelling)
        out->post_processor = own.post_processor;
    return GW_OK;
}

static gw_status role_id(const folder *f, const gw_tokenizer *tokenizer, gw_role role, int32_t *out, gw_error *err)
{
    const gw_added_token *token = gw_added_find(&tokenizer->added, f->roles[role]);
    if (!token)
        return GW_FAIL(err, GW_BAD_FILE, "\"%s\" is empty, but the tokenizer's template needs it", role_keys[role]);
    *out = token->id;
    return GW_OK;
}

static gw_status set_family_template(const folder *f, gw_tokenizer *tokenizer, gw_error *err)
{
    static const char *const optional_spellings[2][2] = {{GW_SPELLING_PLAIN, "A>,|B>"}, {"<A,|<B", "<A>,|<B>"}};
    const char *spelling = f->family->spelling;
    if (!spelling && f->tokenizer.json)
        return GW_OK;
    if (!spelling) {
        bool opens = false, closes = false;
        GW_TRY(gw_json_get_bool(f->settings.json, "add_bos_token", GW_OPTIONAL, &opens, err));
        GW_TRY(gw_json_get_bool(f->settings.json, "add_eos_token", GW_OPTIONAL, &closes, err));
        spelling = optional_spellings[opens][closes];
    }
    int32_t opening = 0, closing = 0;
    if (strchr(spelling, '<'))
        GW_TRY(role_id(f, tokenizer, f->family->opening, &opening, err));
    if (strchr(spelling, '>'))
        GW_TRY(role_id(f, tokenizer, f->family->closing, &closing, err));
    gw_templates_spell(spelling, opening, closing, &tokenizer->templates);
    return GW_OK;
}

static gw_status apply_settings(const folder *f, gw_tokenizer *tokenizer, gw_error *err)
{
    static const char *const sides[] = {"right", "left", NULL};
    const json_object *settings = f->settings.json;
    const char *direction =
        json_object_get_string(gw_json_member(gw_json_member(f->tokenizer.json, "truncation"), "direction"));
    int left = direction && strcmp(direction, "Left") == 0;
    GW_TRY(gw_read_choice(settings, "truncation_side", sides, &left, err));
    tokenizer->truncates_left = left;
    GW_TRY(gw_json_get_bool(settings, "split_special_tokens", GW_OPTIONAL, &tokenizer->added.split_special, err));
    if (tokenizer->model.kind != GW_BPE)
        GW_TRY(gw_json_get_bool(settings, "clean_up_tokenization_spaces", GW_OPTIONAL,
                                &tokenizer->decoder.cleans_spaces, err));
    if (!f->family)
        return GW_OK;
    if (f->family->kind == GW_WORDPIECE && f->roles[GW_UNK].data)
        tokenizer->model.unknown_id = gw_vocab_find(&tokenizer->model.tables.vocab, f->roles[GW_UNK]);
    return set_family_template(f, tokenizer, err);
}

static gw_status load(folder *f, gw_tokenizer *tokenizer, gw_error *err)
{
    gw_recipe recipe;
    GW_TRY(find_family(f, err));
    GW_TRY(load_tables(f, &tokenizer->model.tables, err));
    GW_TRY(list_added_tokens(f, err));
    GW_TRY(choose_recipe(f, &recipe, err));
    const char *source = f->tokenizer.json ? f->tokenizer.path.text : f->dir;
    GW_TRY(gw_blame(gw_tokenizer_build(&recipe, &f->added, tokenizer, err), source, err));
    return gw_blame(apply_settings(f, tokenizer, err), f->settings.path.text, err);
}

gw_status gw_tokenizer_load_folder(const char *dir, gw_tokenizer *tokenizer, gw_error *err)
{
    folder f = {.dir = dir};
    gw_status status = load(&f, tokenizer, err);
    json_object_put(f.tokenizer.json);
    json_object_put(f.settings.json);
    json_object_put(f.model_config.json);
    json_object_put(f.special_tokens.json);
    json_object_put(f.added_tokens.json);
    json_object_put(f.family_stages);
    gw_free(f.added.items);
    return status;
}
