godwit_test(encoder SOURCES test_encoder.c USES godwit_tasks test_scratch)
target_link_options(test_encoder PRIVATE LINKER:--wrap=calloc,--wrap=realloc,--wrap=posix_memalign)
