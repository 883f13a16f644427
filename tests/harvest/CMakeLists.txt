if(NOT LINUX)
  return()
endif()
millrace_test(harvest_test harvest)

# Tests put this folder on LD_LIBRARY_PATH.
add_library(fake_driver MODULE fake_driver.cpp)
target_compile_options(fake_driver PRIVATE -O0)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY fake)
add_custom_command(TARGET fake_driver POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 fake/libnvidia-ml.so.1)
