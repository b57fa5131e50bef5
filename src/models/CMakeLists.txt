godwit_layer(models
  SOURCES bart.c bert.c family.c gpt2.c sentence.c speech.c t5.c weights.c whisper.c
  USES godwit_calls godwit_formats godwit_plan)
