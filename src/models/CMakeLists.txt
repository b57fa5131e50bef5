godwit_layer(models
  SOURCES bert.c family.c sentence.c weights.c
  USES godwit_formats godwit_plan)
