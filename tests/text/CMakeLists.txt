godwit_test(tokenizer SOURCES test_tokenizer.c USES godwit_text test_scratch)
# So that the test can count allocations, and make each one fail.
target_link_options(test_tokenizer PRIVATE LINKER:--wrap=calloc,--wrap=realloc)
