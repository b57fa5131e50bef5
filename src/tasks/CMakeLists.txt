godwit_layer(tasks
  SOURCES batcher.c decoder.c encoder.c job.c model.c pieces.c prompts.c search.c session.c texts.c
          features.c tune.c windows.c
  USES godwit_calls godwit_models godwit_text)
