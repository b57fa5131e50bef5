find_package(ZLIB REQUIRED GLOBAL)

godwit_layer(tasks
  SOURCES batcher.c decoder.c encoder.c job.c model.c pieces.c prompts.c search.c session.c texts.c
          features.c tune.c windows.c
          speech/draft.c speech/languages.c speech/passage.c speech/reading.c speech/segment_list.c speech/source.c
          speech/track.c speech/transcribe.c speech/transcriber.c speech/transcript.c speech/vocabulary.c speech/words.c
  USES godwit_audio godwit_calls godwit_models godwit_text ZLIB::ZLIB)
