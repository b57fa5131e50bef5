#include "tasks/pieces.h"

#include <string.h>

/* What a decoder makes of an incomplete character. */
static bool ends_in_replacement(const char *text, size_t size)
{
    static const char replacement[] = "\xEF\xBF\xBD";
    return size >= strlen(replacement) && strcmp(text + size - strlen(replacement), replacement) == 0;
}

static gw_status decode(const gw_pieces *pieces, const gw_listener *listener, int32_t end, char **text, size_t *size,
                        gw_error *err)
{
    return gw_tokenizer_decode(listener->tokenizer, pieces->ids + pieces->context, (size_t)(end - pieces->context), 1,
                               text, size, err);
}

/* A token's text depends on what precedes it, as with a leading space. So the new ids are decoded after those of the
 * latest piece, whose own text is then left out. */
static gw_status tell(gw_pieces *pieces, const gw_listener *listener, int32_t id, gw_error *err)
{
    char *text = NULL;
    size_t known = 0, size = 0;
    if (listener->tokenizer) {
        GW_TRY(decode(pieces, listener, pieces->told, &text, &known, err));
        gw_text_free(text);
        GW_TRY(decode(pieces, listener, pieces->count, &text, &size, err));
    }
    while (known < size && ((unsigned char)text[known] & 0xC0U) == 0x80U)
        known++;
    if (size > known && (id < 0 || !ends_in_replacement(text, size))) {
        listener->token(listener->user, pieces->input, id, text + known, size - known);
        pieces->context = pieces->told;
        pieces->told = pieces->count;
    } else if (id >= 0) {
        listener->token(listener->user, pieces->input, id, "", 0);
    }
    gw_text_free(text);
    return GW_OK;
}

gw_status gw_pieces_add(gw_pieces *pieces, const gw_listener *listener, int32_t id, gw_error *err)
{
    pieces->ids[pieces->count++] = id;
    return tell(pieces, listener, id, err);
}

gw_status gw_pieces_end(gw_pieces *pieces, const gw_listener *listener, gw_error *err)
{
    return tell(pieces, listener, -1, err);
}
