godwit_layer(base
  SOURCES memory.c processors.c status.c tensor.c threads.c
  USES Threads::Threads m)

target_sources(godwit_base PRIVATE device.c device_stream.c gpu_kinds.c timing.c)
if(GODWIT_WITH_CUDA)
  target_sources(godwit_base PRIVATE device_cuda.c)
  target_link_libraries(godwit_base PUBLIC CUDA::cudart_static)
else()
  target_sources(godwit_base PRIVATE device_no_cuda.c)
endif()
