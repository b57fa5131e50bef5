godwit_layer(base
  SOURCES memory.c number.c processors.c status.c tensor.c threads.c
  USES Threads::Threads m)

target_sources(godwit_base PRIVATE device.c device_stream.c gpu_kinds.c timing.c)
if(GODWIT_WITH_CUDA)
  target_sources(godwit_base PRIVATE device_cuda.c recording_cuda.c stream_cuda.c)
  set_source_files_properties(device_cuda.c PROPERTIES COMPILE_DEFINITIONS GW_ALL_GPUS=$<BOOL:${GODWIT_ALL_GPUS}>)
  target_link_libraries(godwit_base PUBLIC CUDA::cudart_static)
else()
  target_sources(godwit_base PRIVATE device_no_cuda.c)
endif()
