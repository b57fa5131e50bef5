add_library(test_scratch STATIC scratch.c)
target_include_directories(test_scratch PUBLIC .)
target_link_libraries(test_scratch PUBLIC godwit_formats PkgConfig::CMOCKA)

godwit_test(files SOURCES test_files.c USES test_scratch)
godwit_test(safetensors SOURCES test_safetensors.c USES test_scratch)
