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
