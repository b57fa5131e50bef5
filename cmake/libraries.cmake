# The shared libraries that users link: libgodwit, and libgodwit-io for downloads and audio files.

# Linking these in lets the libraries be copied to a machine that lacks them.
set(GODWIT_ARCHIVES)
foreach(name json-c utf8proc pcre2-8)
  find_library(GODWIT_ARCHIVE_${name} lib${name}.a)
  if(GODWIT_ARCHIVE_${name})
    list(APPEND GODWIT_ARCHIVES ${GODWIT_ARCHIVE_${name}})
  endif()
endforeach()

# godwit_library(NAME layers...) declares a shared library that holds the whole of each layer.
function(godwit_library name)
  list(TRANSFORM ARGN PREPEND godwit_ OUTPUT_VARIABLE layers)
  list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  add_library(${name} SHARED ${objects})
  target_include_directories(${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  # The archives come first, so --as-needed drops their shared twins, and libstdc++ with them.
  target_link_libraries(${name} PRIVATE ${GODWIT_ARCHIVES} ${layers})
  target_link_options(${name} PRIVATE
    LINKER:--as-needed,--no-undefined,--exclude-libs=ALL,--version-script=${exports})
  set_target_properties(${name} PROPERTIES
    LINKER_LANGUAGE C LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  # A wheel cannot hold the symbolic links of a versioned library.
  if(NOT SKBUILD)
    set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  endif()
endfunction()

set(core_layers base cpu ops plan formats calls text audio models tasks subtitles)
if(GODWIT_WITH_CUDA)
  list(APPEND core_layers cuda)
endif()
godwit_library(godwit ${core_layers})
godwit_library(godwit-io io)
