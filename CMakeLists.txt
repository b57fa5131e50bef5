cmake_minimum_required(VERSION 3.25)
project(godwit VERSION 0.1.0 LANGUAGES C)

include(cmake/toolchain.cmake)

# Lowest first. Each folder adds its sources with godwit_layer().
foreach(layer base cpu cuda ops plan formats text models tasks io)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

include(cmake/libraries.cmake OPTIONAL)
if(EXISTS ${PROJECT_SOURCE_DIR}/cli/CMakeLists.txt)
  add_subdirectory(cli)
endif()

option(GODWIT_TESTS "Build the tests and benchmarks" ON)
if(GODWIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
