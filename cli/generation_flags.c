#include "generation_flags.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

static void replace(char *text, char old, char replacement)
{
    for (char *at = text; (at = strchr(at, old));)
        *at = replacement;
}

bool generation_flag_name(int32_t index, char name[GENERATION_FLAG_BYTES])
{
    const char *option = gw_generation_option_name(index);
    (void)snprintf(name, GENERATION_FLAG_BYTES, "--%s", option ? option : "");
    replace(name, '_', '-');
    return option != NULL;
}

/* -1 for an option that is not implemented. */
static int32_t option_index(const char *option)
{
    for (int32_t i = 0; gw_generation_option_name(i); i++)
        if (strcmp(option, gw_generation_option_name(i)) == 0)
            return i;
    return -1;
}

bool generation_flag_given(const options *opts, const char *option)
{
    const int32_t index = option_index(option);
    return index >= 0 && (opts->generation_given >> index & 1U);
}

/* As JSON spells it; NULL for any other argument. */
static const char *known_word(const char *argument)
{
    static const char *const words[] = {"true", "false", "never", "null"};
    for (size_t i = 0; argument && i < GW_COUNT(words); i++)
        if (strcasecmp(argument, words[i]) == 0)
            return words[i];
    return NULL;
}

/* A list needs no brackets. */
static gw_status set_option(options *opts, const char *option, const char *value, gw_error *err)
{
    if (!strchr(value, ',') || value[0] == '[')
        return gw_generation_options_set(opts->generation, option, known_word(value) ? known_word(value) : value, err);
    const size_t size = strlen(value) + sizeof "[]";
    char *list = gw_alloc(size, 1);
    if (!list)
        return GW_OUT_OF_MEMORY(err);
    (void)snprintf(list, size, "[%s]", value);
    gw_status status = gw_generation_options_set(opts->generation, option, list, err);
    gw_free(list);
    return status;
}

gw_status generation_flag_parse(options *opts, char ***cursor, bool *taken, gw_error *err)
{
    const char *argument = **cursor, *equals = strchr(argument, '='), *next = (*cursor)[1];
    const int length = (int)strcspn(argument, "=");
    char option[2 * GENERATION_FLAG_BYTES];
    *taken = false;
    if (!opts->command || !(opts->command->bit & GENERATES) || strncmp(argument, "--", 2) != 0)
        return GW_OK;
    (void)snprintf(option, sizeof option, "%.*s", length - 2, argument + 2);
    replace(option, '-', '_');

    const int32_t index = option_index(option);
    const bool is_switch = strcmp(option, "do_sample") == 0 || strcmp(option, "early_stopping") == 0;
    const bool stands_alone = !equals && (is_switch ? !known_word(next) : !next);
    if (index >= 0 && stands_alone && !is_switch)
        return GW_FAIL(err, GW_INVALID, "%s needs a value", argument);
    if (generation_flag_given(opts, option))
        return GW_FAIL(err, GW_INVALID, "%.*s is given twice", length, argument);
    gw_status status = set_option(opts, option, equals ? equals + 1 : stands_alone ? "true" : next, err);
    /* Then it is no option of transformers at all. */
    if (index < 0 && status == GW_INVALID)
        return GW_OK;
    if (status != GW_OK)
        gw_error_prefix(err, "%.*s", length, argument);
    *taken = true;
    *cursor += !equals && !stands_alone;
    opts->generation_given |= index >= 0 ? UINT64_C(1) << index : 0;
    return status;
}
