# What users get: the command, the libraries, and the files by which their builds find those.

add_custom_target(product DEPENDS godwit godwit-io godwit_cli)

if(SKBUILD)
  install(TARGETS godwit godwit-io DESTINATION godwit/native)
  install(TARGETS godwit_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(godwit-io PROPERTIES EXPORT_NAME io)
install(TARGETS godwit godwit-io EXPORT godwit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS godwit_cli)
install(DIRECTORY include/godwit TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/godwit)
write_basic_package_version_file(godwit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT godwit NAMESPACE godwit:: FILE godwit-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/godwit-config-version.cmake DESTINATION ${package_dir})

# Its paths are relative, since the prefix may be chosen as late as the installation.
function(godwit_pkg_config library description)
  file(RELATIVE_PATH headers_from_libdir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/godwit.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

godwit_pkg_config(godwit "Transformer kernels, and an engine that runs Hugging Face models on them")
godwit_pkg_config(godwit-io "Model downloads and audio files for Godwit")
