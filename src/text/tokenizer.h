/* What the layers above need of the tokenizer beyond its public interface. */
#ifndef GODWIT_TEXT_TOKENIZER_H
#define GODWIT_TEXT_TOKENIZER_H

#include <godwit/tokenizer.h>

#include <stdbool.h>

/* Whether the folder has some tokenizer files. gw_tokenizer_open() may still refuse them, with the reason. */
bool gw_tokenizer_present(const char *dir);

#endif
