#include "text/added.h"

#include "text/unicode.h"

gw_status gw_added_token_read(json_object *json, bool special, gw_added_token *out, gw_error *err)
{
    *out = (gw_added_token){.special = special, .normalized = !special};
    if (!json_object_is_type(json, json_type_object))
        return gw_string_span(json, "token", &out->content, err);
    GW_TRY(gw_read_span(json, "content", GW_REQUIRED, NULL, &out->content, err));
    GW_TRY(gw_json_get_int32(json, "id", GW_OPTIONAL, 0, INT32_MAX, &out->id, err));
    GW_TRY(gw_json_get_bool(json, "special", GW_OPTIONAL, &out->special, err));
    out->normalized = !out->special;
    GW_TRY(gw_json_get_bool(json, "normalized", GW_OPTIONAL, &out->normalized, err));
    GW_TRY(gw_json_get_bool(json, "single_word", GW_OPTIONAL, &out->single_word, err));
    GW_TRY(gw_json_get_bool(json, "lstrip", GW_OPTIONAL, &out->lstrip, err));
    return gw_json_get_bool(json, "rstrip", GW_OPTIONAL, &out->rstrip, err);
}

gw_status gw_added_list_add(gw_added_list *list, gw_added_token token, gw_error *err)
{
    if (!gw_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items))
        return GW_OUT_OF_MEMORY(err);
    list->items[list->count++] = token;
    return GW_OK;
}

gw_status gw_added_list_read(const json_object *document, gw_added_list *list, gw_error *err)
{
    json_object *tokens = NULL;
    GW_TRY(gw_json_get(document, "added_tokens", GW_OPTIONAL, json_type_array, &tokens, err));
    for (size_t i = 0; tokens && i < json_object_array_length(tokens); i++) {
        gw_added_token token;
        GW_TRY(gw_blame(gw_added_token_read(json_object_array_get_idx(tokens, i), false, &token, err), "added_tokens",
                        err));
        GW_TRY(gw_added_list_add(list, token, err));
    }
    return GW_OK;
}

/* Fills the place of each content's last mention. The other places keep an empty content. */
static void assign_ids(const gw_added_list *list, const gw_subwords *model, gw_added *out)
{
    const gw_vocab *vocab = &model->tables.vocab;
    int32_t next_id = (int32_t)(model->kind == GW_UNIGRAM ? vocab->texts.count : vocab->distinct_count);
    for (size_t i = 0; i < list->count; i++) {
        int32_t place = gw_vocab_find(&out->contents, list->items[i].content);
        gw_added_token *token = &out->tokens[place];
        if (token->content.size || list->items[i].content.size == 0)
            continue;
        *token = list->items[place];
        token->content = gw_strings_at(&out->contents.texts, i);
        token->id = gw_vocab_find(vocab, token->content);
        if (token->id == GW_NO_ID)
            token->id = next_id;
        next_id = (int32_t)gw_max(next_id, token->id + 1);
    }
    /* What was once special stays so. */
    for (size_t i = 0; i < list->count; i++)
        out->tokens[gw_vocab_find(&out->contents, list->items[i].content)].special |= list->items[i].special;
}

static gw_status add_patterns(gw_added *added, const gw_normalizer *normalizer, gw_normalizer_scratch *scratch,
                              gw_error *err)
{
    /* Backwards, so that the first wins where two normalise alike. */
    for (size_t i = added->count; i-- > 0;) {
        const gw_added_token *token = &added->tokens[i];
        gw_added_matcher *matcher = token->normalized ? &added->normalized : &added->raw;
        gw_span pattern = token->content;
        if (token->normalized)
            GW_TRY(gw_normalize(normalizer, &pattern, scratch, err));
        if (pattern.size) {
            gw_vocab_add(&added->ids, pattern, token->id);
            gw_vocab_add(&matcher->patterns, pattern, (int32_t)i);
            matcher->starts[(unsigned char)pattern.data[0]] = true;
        }
    }
    GW_TRY(gw_vocab_index(&added->ids, err));
    GW_TRY(gw_vocab_index(&added->raw.patterns, err));
    return gw_vocab_index(&added->normalized.patterns, err);
}

gw_status gw_added_build(const gw_added_list *list, const gw_subwords *model, const gw_normalizer *normalizer,
                         gw_added *out, gw_error *err)
{
    out->tokens = gw_alloc(list->count, sizeof *out->tokens);
    if (!out->tokens)
        return GW_OUT_OF_MEMORY(err);
    out->count = list->count;
    for (size_t i = 0; i < list->count; i++)
        gw_vocab_add(&out->contents, list->items[i].content, (int32_t)i);
    GW_TRY(gw_vocab_index(&out->contents, err));
    assign_ids(list, model, out);
    gw_normalizer_scratch scratch = {0};
    gw_status status = add_patterns(out, normalizer, &scratch, err);
    gw_normalizer_scratch_release(&scratch);
    return status;
}

void gw_added_release(gw_added *added)
{
    gw_free(added->tokens);
    gw_vocab_release(&added->contents);
    gw_vocab_release(&added->ids);
    gw_vocab_release(&added->raw.patterns);
    gw_vocab_release(&added->normalized.patterns);
}

const gw_added_token *gw_added_find(const gw_added *added, gw_span content)
{
    int32_t place = content.size ? gw_vocab_find(&added->contents, content) : GW_NO_ID;
    return place == GW_NO_ID ? NULL : &added->tokens[place];
}

static bool touches_word(gw_span text, size_t start, size_t end)
{
    return (start > 0 && gw_is_word_char(gw_previous_char(text, &start))) ||
           (end < text.size && gw_is_word_char(gw_next_char(text, &end)));
}

/* Moves `searched` past the leftmost and longest token that may stand where it does. */
static const gw_added_token *search(const gw_added *added, const gw_added_matcher *matcher, gw_span text, size_t *start,
                                    size_t *searched)
{
    for (size_t at = *searched, size; matcher->patterns.longest && at < text.size; at++) {
        if (!matcher->starts[(unsigned char)text.data[at]])
            continue;
        int32_t place = gw_vocab_longest(&matcher->patterns, gw_span_of(""), gw_slice(text, at, text.size), &size);
        if (place == GW_NO_ID)
            continue;
        const gw_added_token *token = &added->tokens[place];
        if ((token->special && added->split_special) || (token->single_word && touches_word(text, at, at + size))) {
            at += size - 1;
            continue;
        }
        *start = at;
        *searched = at + size;
        return token;
    }
    return NULL;
}

int32_t gw_added_next(const gw_added *added, const gw_added_matcher *matcher, gw_span text, gw_added_walk *walk)
{
    size_t start = text.size;
    const gw_added_token *token = search(added, matcher, text, &start, &walk->searched);
    /* A token of spaces may lie among those that its neighbour took. */
    walk->before = gw_slice(text, walk->done, start > walk->done ? start : walk->done);
    if (!token)
        return GW_NO_ID;
    if (token->lstrip)
        walk->before.size = gw_skip_spaces_back(walk->before, walk->before.size);
    if (!token->rstrip)
        walk->done = walk->searched;
    else if (walk->searched > walk->done)
        walk->done = gw_skip_spaces(text, walk->searched);
    return token->id;
}

bool gw_added_allows_cuts(const gw_added *added)
{
    for (size_t i = 0; i < added->count; i++)
        if (added->tokens[i].rstrip)
            return false;
    gw_span raw = gw_bytes_span(&added->raw.patterns.texts.bytes);
    gw_span normalized = gw_bytes_span(&added->normalized.patterns.texts.bytes);
    return !memchr(raw.data, ' ', raw.size) && !memchr(normalized.data, ' ', normalized.size);
}
