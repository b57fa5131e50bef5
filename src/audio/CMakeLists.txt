godwit_layer(audio SOURCES pauses.c tape.c warp.c USES godwit_base)
