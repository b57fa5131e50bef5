godwit_layer(subtitles
  SOURCES cues.c json.c lines.c subtitles.c
  USES godwit_text)
