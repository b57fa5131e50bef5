#include "tasks/speech/segment_list.h"

#include <string.h>

gw_status gw_segment_list_add(gw_segment_list *list, const gw_segment *segment, gw_error *err)
{
    gw_arena *memory = &list->memory;
    gw_segment copy = *segment;
    int32_t *tokens = gw_arena_alloc(memory, segment->token_count + 1, sizeof *tokens);
    gw_word *words = gw_arena_alloc(memory, segment->word_count + 1, sizeof *words);
    copy.text = gw_arena_copy(memory, segment->text, segment->text_size);
    copy.language = gw_arena_copy(memory, segment->language, strlen(segment->language));
    if (!tokens || !words || !copy.text || !copy.language ||
        !gw_reserve(&list->items, &list->capacity, list->count + 1, sizeof copy))
        return GW_OUT_OF_MEMORY(err);
    copy.tokens = memcpy(tokens, segment->tokens, segment->token_count * sizeof *tokens);
    copy.words = words;
    for (size_t i = 0; i < segment->word_count; i++) {
        words[i] = segment->words[i];
        words[i].text = gw_arena_copy(memory, words[i].text, words[i].text_size);
        if (!words[i].text)
            return GW_OUT_OF_MEMORY(err);
    }
    list->items[list->count++] = copy;
    return GW_OK;
}

void gw_segment_list_release(gw_segment_list *list)
{
    gw_arena_release(&list->memory);
    gw_free(list->items);
    *list = (gw_segment_list){0};
}
