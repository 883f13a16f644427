# What `make install` and `make package` put together (see scripts/packages).
install(TARGETS millrace COMPONENT serve RUNTIME DESTINATION bin)
if(TARGET millrace-worker)
  install(TARGETS millrace-worker COMPONENT worker RUNTIME DESTINATION bin)
endif()

if(TARGET harvest_client)
  include(CMakePackageConfigHelpers)
  configure_package_config_file(cmake/millrace-config.cmake.in millrace-config.cmake
                                INSTALL_DESTINATION lib/cmake/millrace)
  write_basic_package_version_file(millrace-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${CMAKE_BINARY_DIR}/millrace-config.cmake ${CMAKE_BINARY_DIR}/millrace-config-version.cmake
          DESTINATION lib/cmake/millrace COMPONENT development)
  install(EXPORT millrace NAMESPACE millrace:: FILE millrace-targets.cmake DESTINATION lib/cmake/millrace
          COMPONENT development)
endif()

# The packages' worker: the same objects, linked to the ggml that picks its kernels at run time.
set(MILLRACE_PORTABLE_GGML "" CACHE PATH "Where scripts/packages/portable_ggml.sh installed ggml")
if(TARGET millrace-worker AND EXISTS "${MILLRACE_PORTABLE_GGML}/lib/libggml.so")
  get_target_property(native tuned_ggml INTERFACE_LINK_LIBRARIES)
  set(portable "${MILLRACE_PORTABLE_GGML}/lib/libggml.so;${MILLRACE_PORTABLE_GGML}/lib/libggml-base.so")
  set(wanted "$<BOOL:$<TARGET_PROPERTY:PORTABLE_GGML>>")
  set_target_properties(tuned_ggml PROPERTIES
                        INTERFACE_LINK_LIBRARIES "$<${wanted}:${portable}>;$<$<NOT:${wanted}>:${native}>")

  add_executable(portable-worker EXCLUDE_FROM_ALL $<TARGET_OBJECTS:millrace-worker>)
  get_target_property(libraries millrace-worker LINK_LIBRARIES)
  list(FILTER libraries EXCLUDE REGEX "^::@")
  target_link_libraries(portable-worker PRIVATE ${libraries})
  set_target_properties(portable-worker PROPERTIES PORTABLE_GGML ON LINKER_LANGUAGE CXX)
  install(PROGRAMS $<TARGET_FILE:portable-worker> DESTINATION bin RENAME millrace-worker
          COMPONENT portable-worker EXCLUDE_FROM_ALL)
  file(GLOB kernels "${MILLRACE_PORTABLE_GGML}/bin/*.so")
  file(GLOB libraries "${MILLRACE_PORTABLE_GGML}/lib/libggml*.so.[0-9]")
  foreach(library IN LISTS kernels libraries)
    cmake_path(GET library FILENAME name)
    file(REAL_PATH "${library}" library)
    install(PROGRAMS "${library}" DESTINATION lib/millrace RENAME ${name} COMPONENT portable-worker EXCLUDE_FROM_ALL)
  endforeach()
endif()
