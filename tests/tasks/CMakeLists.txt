foreach(task encoder decoder)
  godwit_test(${task} SOURCES test_${task}.c support.c USES godwit_tasks test_scratch)
  target_link_options(test_${task} PRIVATE LINKER:--wrap=calloc,--wrap=realloc,--wrap=posix_memalign)
endforeach()
