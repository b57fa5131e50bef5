godwit_test(search SOURCES test_search.c reference.c USES godwit_ops)
