pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET GLOBAL json-c)

godwit_layer(formats
  SOURCES file.c json.c
  USES godwit_base PkgConfig::JSON_C)
