godwit_layer(cpu
  SOURCES panels.c tasks.c
          plain/attention.c plain/elementwise.c plain/embedding.c plain/gemm.c plain/norm.c plain/pool.c
  USES godwit_base)
