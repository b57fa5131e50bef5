godwit_layer(tasks
  SOURCES batcher.c encoder.c job.c model.c search.c session.c texts.c
  USES godwit_models godwit_text)
