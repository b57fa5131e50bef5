/* SentencePiece's model: of all the ways to cut a word into tokens, the one whose scores have the highest sum. */
#include "text/subwords.h"

gw_status gw_unigram_read(const json_object *json, gw_subwords *model, gw_error *err)
{
    enum { UNKNOWN_PENALTY = 10 };
    const double *scores = model->tables.scores;
    size_t count = model->tables.vocab.texts.count;
    if (!scores)
        return GW_FAIL(err, GW_BAD_FILE, "a Unigram \"vocab\" must be a list of tokens with their scores");
    GW_TRY(gw_json_get_int32(json, "unk_id", GW_OPTIONAL, 0, (int32_t)count - 1, &model->unknown_id, err));
    double lowest = scores[0];
    for (size_t i = 1; i < count; i++)
        lowest = scores[i] < lowest ? scores[i] : lowest;
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    return GW_OK;
}

/* The best path to a byte offset, and its last token. */
typedef struct node {
    double score;
    int32_t id;
    uint32_t size; /* 0: not reached */
} node;

static void offer(node *from, size_t size, int32_t id, double score)
{
    score += from->score;
    if (from[size].size == 0 || score > from[size].score)
        from[size] = (node){score, id, (uint32_t)size};
}

static void find_best_paths(const gw_subwords *model, gw_span word, node *nodes)
{
    const gw_vocab *vocab = &model->tables.vocab;
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        gw_next_char(word, &end);
        bool char_is_token = false;
        gw_prefix_walk walk = gw_vocab_walk(vocab, gw_span_of(""), gw_slice(word, start, word.size));
        for (int32_t id; (id = gw_vocab_next(vocab, &walk)) != GW_NO_ID;) {
            offer(&nodes[start], walk.size, id, model->tables.scores[id]);
            char_is_token |= walk.size == end - start;
        }
        if (!char_is_token)
            offer(&nodes[start], end - start, model->unknown_id, model->unknown_score);
    }
}

/* Afterwards each node on the best path holds the token that starts there. */
static void turn_path_around(node *nodes, size_t end)
{
    for (node last = nodes[end]; end > 0;) {
        end -= last.size;
        node earlier = nodes[end];
        nodes[end] = last;
        last = earlier;
    }
}

static gw_status add_unknown_run(const gw_subwords *model, gw_span run, gw_ids *out, gw_error *err)
{
    int32_t id = gw_vocab_find(&model->tables.vocab, run);
    if (id != GW_NO_ID)
        return gw_ids_add(out, id, err);
    return gw_has_byte_fallback(model, run) ? gw_add_byte_fallback(model, run, out, err)
                                            : gw_add_unknown(model, out, err);
}

gw_status gw_unigram_encode(const gw_subwords *model, gw_span word, gw_subwords_scratch *scratch, gw_ids *out,
                            gw_error *err)
{
    gw_bytes_clear(&scratch->nodes);
    node *nodes = (void *)gw_bytes_room(&scratch->nodes, (word.size + 1) * sizeof *nodes);
    if (!nodes)
        return GW_OUT_OF_MEMORY(err);
    memset(nodes, 0, (word.size + 1) * sizeof *nodes);
    find_best_paths(model, word, nodes);
    turn_path_around(nodes, word.size);
    for (size_t start = 0, end; start < word.size; start = end) {
        end = start + nodes[start].size;
        if (nodes[start].id != model->unknown_id) {
            GW_TRY(gw_ids_add(out, nodes[start].id, err));
            continue;
        }
        while (end < word.size && nodes[end].id == model->unknown_id)
            end += nodes[end].size;
        GW_TRY(add_unknown_run(model, gw_slice(word, start, end), out, err));
    }
    return GW_OK;
}
