pkg_check_modules(CURL REQUIRED IMPORTED_TARGET GLOBAL libcurl)

godwit_layer(io
  SOURCES cache.c callbacks.c digest.c download.c environment.c http.c hub.c snapshot.c url.c
  USES godwit_formats PkgConfig::CURL)
