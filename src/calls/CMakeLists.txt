godwit_layer(calls
  SOURCES context.c
  USES godwit_ops godwit_formats)
