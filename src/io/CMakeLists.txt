pkg_check_modules(CURL REQUIRED IMPORTED_TARGET GLOBAL libcurl)
# Only their headers: audio/libraries.c loads them.
pkg_check_modules(AUDIO REQUIRED sndfile>=1.1 soxr)
set(GODWIT_OPENED_LIBRARIES ${AUDIO_LINK_LIBRARIES} PARENT_SCOPE)

godwit_layer(io
  SOURCES
    cache.c callbacks.c digest.c download.c environment.c http.c hub.c snapshot.c url.c
    audio/ahead.c audio/audio.c audio/decoder.c audio/ffmpeg.c audio/gaps.c audio/libraries.c audio/mono.c
  USES godwit_formats PkgConfig::CURL ${CMAKE_DL_LIBS})
target_include_directories(godwit_io SYSTEM PRIVATE ${AUDIO_INCLUDE_DIRS})
