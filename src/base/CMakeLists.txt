godwit_layer(base
  SOURCES memory.c status.c
  USES Threads::Threads m)
