pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# godwit_test(NAME SOURCES files... USES layers...) declares the cmocka program test_NAME and runs it under CTest.
function(godwit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;USES")
  add_executable(test_${name} ${test_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${test_USES} PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
