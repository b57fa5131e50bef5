#include "io/snapshot.h"

#include "formats/json.h"

#include <stdio.h>
#include <string.h>

enum { MOST_MODULES = 64 };

typedef struct walk {
    const gw_download *download;
    gw_gaps *gaps; /* NULL: download instead */
} walk;

/* A list of names of which one is enough, best first. */
#define ANY_OF(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char weights_index[] = "model.safetensors.index.json";

/* Names come from the model's own files. With an empty or a dotted part, a link could lead out of the cache. */
static gw_status join_name(const char *folder, const char *file, char name[GW_HUB_NAME_BYTES], gw_error *err)
{
    bool sound = snprintf(name, GW_HUB_NAME_BYTES, "%s%s%s", folder, *folder ? "/" : "", file) < GW_HUB_NAME_BYTES;
    for (const char *part = name; sound; part++) {
        size_t length = strcspn(part, "/");
        sound = length > strspn(part, ".");
        part += length;
        if (!*part)
            break;
    }
    return sound
               ? GW_OK
               : GW_FAIL(err, GW_BAD_FILE, "the model lists \"%s\", which is not a plain name inside its folder", name);
}

static gw_status note_gap(const walk *w, const char *name, gw_cached state, gw_presence presence, gw_error *err)
{
    gw_gaps *gaps = w->gaps;
    if (!gaps && presence == GW_REQUIRED)
        return GW_FAIL(err, GW_BAD_FILE, "the hub has no %s for this model (404)%s", name,
                       strstr(name, "model.safetensors") ? ", and weights are read only as safetensors: convert them "
                                                           "with save_pretrained(), or choose a revision that has them"
                       : strcmp(name, "tokenizer.json") == 0
                           ? ": AutoTokenizer's save_pretrained() writes one to a folder"
                           : "");
    if (!gaps)
        return GW_OK;
    if (presence == GW_REQUIRED || state == GW_CACHED_MISSING) {
        if (!gaps->missing[0])
            (void)snprintf(gaps->missing, sizeof gaps->missing, "%s", name);
    } else if (state == GW_CACHED_UNKNOWN) {
        size_t used = strlen(gaps->unconfirmed);
        (void)snprintf(gaps->unconfirmed + used, sizeof gaps->unconfirmed - used, "%s%s", used ? ", " : "", name);
    }
    return GW_OK;
}

/* *found is the first of `files` that the snapshot has by the end, or NULL. */
static gw_status find_any(const walk *w, const char *folder, const char *const *files, gw_presence presence,
                          const char **found, gw_error *err)
{
    const gw_download *d = w->download;
    char name[GW_HUB_NAME_BYTES];
    size_t doubtful = 0;
    gw_cached doubt = GW_CACHED_ABSENT;
    *found = NULL;
    for (size_t i = 0; files[i]; i++) {
        GW_TRY(join_name(folder, files[i], name, err));
        gw_cached state = gw_cache_look_up(d->cache, name);
        bool exists = state == GW_CACHED_PRESENT;
        if (!w->gaps && (!exists || d->desc->refresh))
            GW_TRY(gw_download_file(d, name, &exists, err));
        if (exists) {
            *found = files[i];
            return GW_OK;
        }
        if (doubt == GW_CACHED_ABSENT && state != GW_CACHED_ABSENT) {
            doubt = state;
            doubtful = i;
        }
    }
    GW_TRY(join_name(folder, files[w->gaps ? doubtful : 0], name, err));
    return note_gap(w, name, doubt, presence, err);
}

static gw_status want(const walk *w, const char *folder, const char *file, gw_presence presence, gw_error *err)
{
    const char *found;
    return find_any(w, folder, ANY_OF(file), presence, &found, err);
}

typedef gw_status (*visit_fn)(const walk *w, const char *folder, json_object *document, gw_error *err);

static gw_status visit_json(const walk *w, const char *folder, const char *file, json_type type, visit_fn visit,
                            gw_error *err)
{
    gw_path path;
    json_object *document = NULL;
    GW_TRY(gw_path_join(w->download->cache->snapshot.text, folder, &path, err));
    GW_TRY(gw_path_join(path.text, file, &path, err));
    GW_TRY(gw_json_load(path.text, GW_CONFIG_MAX_BYTES, type, &document, err));
    gw_status status = visit(w, folder, document, err);
    json_object_put(document);
    return status;
}

static gw_status want_each_shard_once(const walk *w, const char *folder, json_object *map, json_object *seen,
                                      gw_error *err)
{
    json_object_iter tensor;
    json_object_object_foreachC(map, tensor)
    {
        const char *shard = "";
        GW_TRY(gw_json_get_string(map, tensor.key, GW_REQUIRED, &shard, err));
        if (json_object_object_get_ex(seen, shard, NULL))
            continue;
        if (json_object_object_add(seen, shard, NULL) != 0)
            return GW_OUT_OF_MEMORY(err);
        GW_TRY(want(w, folder, shard, GW_REQUIRED, err));
    }
    return GW_OK;
}

static gw_status want_shards(const walk *w, const char *folder, json_object *index, gw_error *err)
{
    json_object *map = gw_json_member(index, "weight_map");
    if (!json_object_is_type(map, json_type_object))
        return GW_FAIL(err, GW_BAD_FILE, "%s has no \"weight_map\" object", weights_index);
    json_object *seen = json_object_new_object();
    gw_status status = seen ? want_each_shard_once(w, folder, map, seen, err) : GW_OUT_OF_MEMORY(err);
    json_object_put(seen);
    return status;
}

static gw_status want_weights(const walk *w, const char *folder, gw_error *err)
{
    const char *found;
    GW_TRY(find_any(w, folder, ANY_OF("model.safetensors", weights_index), GW_REQUIRED, &found, err));
    return found == weights_index ? visit_json(w, folder, found, json_type_object, want_shards, err) : GW_OK;
}

static gw_status want_tokenizer(const walk *w, const char *folder, gw_presence presence, gw_error *err)
{
    static const char *const settings[] = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"};
    static const char bpe_vocabulary[] = "vocab.json";
    const char *found;
    GW_TRY(find_any(w, folder, ANY_OF("tokenizer.json"), GW_OPTIONAL, &found, err));
    if (!found)
        GW_TRY(find_any(w, folder, ANY_OF("vocab.txt", bpe_vocabulary), GW_OPTIONAL, &found, err));
    if (!found && presence == GW_REQUIRED)
        return want(w, folder, "tokenizer.json", GW_REQUIRED, err);
    if (found == bpe_vocabulary)
        GW_TRY(want(w, folder, "merges.txt", GW_OPTIONAL, err));
    for (size_t i = 0; found && i < GW_COUNT(settings); i++)
        GW_TRY(want(w, folder, settings[i], GW_OPTIONAL, err));
    return GW_OK;
}

static gw_status want_preprocessor(const walk *w, const char *folder, json_object *config, gw_error *err)
{
    return gw_json_member(config, "num_mel_bins") ? want(w, folder, "preprocessor_config.json", GW_OPTIONAL, err)
                                                  : GW_OK;
}

static gw_status want_transformer(const walk *w, const char *folder, gw_error *err)
{
    const char *found;
    /* The loader must see an adapter to refuse it. */
    GW_TRY(want(w, folder, "adapter_config.json", GW_OPTIONAL, err));
    GW_TRY(find_any(w, folder, ANY_OF("config.json"), GW_REQUIRED, &found, err));
    if (found)
        GW_TRY(visit_json(w, folder, found, json_type_object, want_preprocessor, err));
    GW_TRY(want(w, folder, "generation_config.json", GW_OPTIONAL, err));
    GW_TRY(want_tokenizer(w, folder, GW_OPTIONAL, err));
    return want_weights(w, folder, err);
}

static gw_status want_module(const walk *w, const char *folder, const char *type, gw_error *err)
{
    const char *dot = strrchr(type, '.'), *kind = dot ? dot + 1 : type, *found;
    if (strcmp(kind, "Transformer") == 0) {
        GW_TRY(find_any(w, folder,
                        ANY_OF("sentence_bert_config.json", "sentence_roberta_config.json",
                               "sentence_distilbert_config.json", "sentence_camembert_config.json",
                               "sentence_xlm-roberta_config.json"),
                        GW_OPTIONAL, &found, err));
        return want_transformer(w, folder, err);
    }
    bool has_weights = strcmp(kind, "Dense") == 0 || strcmp(kind, "LayerNorm") == 0;
    GW_TRY(
        want(w, folder, "config.json", has_weights || strcmp(kind, "Pooling") == 0 ? GW_REQUIRED : GW_OPTIONAL, err));
    return has_weights ? want_weights(w, folder, err) : GW_OK;
}

static gw_status want_modules(const walk *w, const char *root, json_object *modules, gw_error *err)
{
    GW_TRY(want(w, root, "config_sentence_transformers.json", GW_OPTIONAL, err));
    if (json_object_array_length(modules) > MOST_MODULES)
        return GW_FAIL(err, GW_UNSUPPORTED, "modules.json lists more than %d modules", MOST_MODULES);
    for (size_t i = 0; i < json_object_array_length(modules); i++) {
        const json_object *module = json_object_array_get_idx(modules, i);
        const char *folder = "", *type = "";
        if (gw_json_get_string(module, "path", GW_REQUIRED, &folder, err) ||
            gw_json_get_string(module, "type", GW_REQUIRED, &type, err)) {
            gw_error_prefix(err, "modules.json");
            return GW_BAD_FILE;
        }
        GW_TRY(want_module(w, strcmp(folder, ".") == 0 ? root : folder, type, err));
    }
    return GW_OK;
}

static gw_status want_model(const walk *w, gw_error *err)
{
    if (w->download->desc->tokenizer_only) {
        GW_TRY(want(w, "", "config.json", GW_OPTIONAL, err)); /* it may name the tokenizer's class */
        return want_tokenizer(w, "", GW_REQUIRED, err);
    }
    const char *modules;
    GW_TRY(find_any(w, "", ANY_OF("modules.json"), GW_OPTIONAL, &modules, err));
    return modules ? visit_json(w, "", modules, json_type_array, want_modules, err) : want_transformer(w, "", err);
}

gw_status gw_snapshot_check(const gw_download *d, gw_gaps *gaps, gw_error *err)
{
    *gaps = (gw_gaps){0};
    return want_model(&(walk){.download = d, .gaps = gaps}, err);
}

gw_status gw_snapshot_fill(const gw_download *d, gw_error *err)
{
    return want_model(&(walk){.download = d}, err);
}
