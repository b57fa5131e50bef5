#include "text/vocab.h"

/* Ids may leave gaps, but the table of them must stay in proportion to the file. */
enum { MAX_UNUSED_IDS = 1 << 20 };

typedef struct gw_vocab_slot {
    uint32_t hash, entry; /* entry 0: free */
} slot;

static inline uint64_t hash_byte(uint64_t hash, char byte)
{
    return ((hash << 23 | hash >> 41) ^ (unsigned char)byte) * GW_HASH_MULTIPLIER;
}

static inline uint64_t hash_text(uint64_t hash, gw_span text)
{
    for (size_t i = 0; i < text.size; i++)
        hash = hash_byte(hash, text.data[i]);
    return hash;
}

/* The slot of a text, or the free one where it would go. */
static inline slot *find_slot(const gw_vocab *vocab, uint64_t hash, gw_span head, gw_span tail)
{
    size_t mask = gw_hash_places(vocab->slot_shift) - 1;
    for (size_t i = hash >> vocab->slot_shift;; i = (i + 1) & mask) {
        slot *s = &vocab->slots[i];
        if (s->entry == 0)
            return s;
        if (s->hash != (uint32_t)hash)
            continue;
        gw_span text = gw_strings_at(&vocab->texts, s->entry - 1);
        if (gw_starts_with(text, head) && gw_span_equal(gw_slice(text, head.size, text.size), tail))
            return s;
    }
}

static inline int32_t find_id(const gw_vocab *vocab, uint64_t hash, gw_span head, gw_span tail)
{
    uint32_t entry = find_slot(vocab, hash, head, tail)->entry;
    return entry ? vocab->ids[entry - 1] : GW_NO_ID;
}

void gw_vocab_end_entry(gw_vocab *vocab, int32_t id)
{
    if (gw_reserve(&vocab->ids, &vocab->ids_capacity, vocab->texts.count + 1, sizeof *vocab->ids)) {
        vocab->ids[vocab->texts.count] = id;
        gw_strings_end(&vocab->texts);
    } else {
        vocab->texts.bytes.failed = true;
    }
}

void gw_vocab_add(gw_vocab *vocab, gw_span text, int32_t id)
{
    gw_bytes_add(&vocab->texts.bytes, text);
    gw_vocab_end_entry(vocab, id);
}

static void index_entry(gw_vocab *vocab, uint32_t entry)
{
    gw_span text = gw_strings_at(&vocab->texts, entry - 1);
    uint64_t hash = vocab->seed;
    for (size_t i = 0; i < text.size; i++) {
        hash = hash_byte(hash, text.data[i]);
        uint64_t bit = hash >> vocab->prefix_shift;
        vocab->prefixes[bit / 64] |= (uint64_t)1 << bit % 64;
    }
    slot *s = find_slot(vocab, hash, gw_span_of(""), text);
    vocab->distinct_count += s->entry == 0;
    *s = (slot){(uint32_t)hash, entry};
    vocab->entry_of_id[vocab->ids[entry - 1]] = entry;
}

static gw_status measure(gw_vocab *vocab, gw_error *err)
{
    for (size_t i = 0; i < vocab->texts.count; i++) {
        gw_span text = gw_strings_at(&vocab->texts, i);
        size_t id = (size_t)vocab->ids[i];
        if (text.size > GW_MAX_TOKEN_BYTES)
            return GW_FAIL(err, GW_UNSUPPORTED, "token %zu has %zu bytes; the limit is %d", id, text.size,
                           GW_MAX_TOKEN_BYTES);
        if (id >= vocab->texts.count + MAX_UNUSED_IDS)
            return GW_FAIL(err, GW_BAD_FILE, "token \"%.*s\" has id %zu, far past the %zu tokens of the vocabulary",
                           GW_QUOTE(text), id, vocab->texts.count);
        vocab->id_limit = id < vocab->id_limit ? vocab->id_limit : id + 1;
        vocab->longest = text.size < vocab->longest ? vocab->longest : text.size;
    }
    return GW_OK;
}

gw_status gw_vocab_index(gw_vocab *vocab, gw_error *err)
{
    if (vocab->texts.bytes.failed)
        return GW_OUT_OF_MEMORY(err);
    GW_TRY(measure(vocab, err));
    vocab->slot_shift = gw_hash_shift(2 * vocab->texts.count);
    vocab->prefix_shift = gw_hash_shift(4 * vocab->texts.bytes.size);
    vocab->slots = gw_alloc(gw_hash_places(vocab->slot_shift), sizeof *vocab->slots);
    vocab->prefixes = gw_alloc(gw_hash_places(vocab->prefix_shift) / 64, sizeof *vocab->prefixes);
    vocab->entry_of_id = gw_alloc(vocab->id_limit, sizeof *vocab->entry_of_id);
    if (!vocab->slots || !vocab->prefixes || !vocab->entry_of_id)
        return GW_OUT_OF_MEMORY(err);
    /* An address differs from run to run, so a file cannot be made to collide. No result depends on the seed. */
    vocab->seed = (uintptr_t)vocab->slots * GW_HASH_MULTIPLIER;
    for (size_t i = 0; i < vocab->texts.count; i++)
        index_entry(vocab, (uint32_t)i + 1);
    return GW_OK;
}

void gw_vocab_release(gw_vocab *vocab)
{
    gw_strings_release(&vocab->texts);
    gw_free(vocab->ids);
    gw_free(vocab->entry_of_id);
    gw_free(vocab->slots);
    gw_free(vocab->prefixes);
    *vocab = (gw_vocab){0};
}

int32_t gw_vocab_find_joined(const gw_vocab *vocab, gw_span head, gw_span tail)
{
    if (head.size + tail.size > vocab->longest)
        return GW_NO_ID;
    return find_id(vocab, hash_text(hash_text(vocab->seed, head), tail), head, tail);
}

gw_span gw_vocab_text(const gw_vocab *vocab, int32_t id)
{
    uint32_t entry = (size_t)id < vocab->id_limit ? vocab->entry_of_id[id] : 0;
    return entry ? gw_strings_at(&vocab->texts, entry - 1) : (gw_span){0};
}

gw_prefix_walk gw_vocab_walk(const gw_vocab *vocab, gw_span head, gw_span text)
{
    return (gw_prefix_walk){head, text, hash_text(vocab->seed, head), 0};
}

int32_t gw_vocab_next(const gw_vocab *vocab, gw_prefix_walk *walk)
{
    gw_span text = walk->text;
    uint64_t hash = walk->hash;
    for (size_t size = walk->size; size < text.size && size < vocab->longest;) {
        do
            hash = hash_byte(hash, text.data[size++]);
        while (size < text.size && gw_utf8_continues(text.data[size]));
        uint64_t bit = hash >> vocab->prefix_shift;
        if (!(vocab->prefixes[bit / 64] >> bit % 64 & 1))
            break;
        int32_t id = find_id(vocab, hash, walk->head, gw_slice(text, 0, size));
        if (id != GW_NO_ID) {
            walk->hash = hash;
            walk->size = size;
            return id;
        }
    }
    return GW_NO_ID;
}

int32_t gw_vocab_longest(const gw_vocab *vocab, gw_span head, gw_span text, size_t *size)
{
    gw_prefix_walk walk = gw_vocab_walk(vocab, head, text);
    int32_t longest = GW_NO_ID;
    for (int32_t id; (id = gw_vocab_next(vocab, &walk)) != GW_NO_ID;)
        longest = id;
    *size = walk.size;
    return longest;
}
