find_package(OpenSSL 3.2 REQUIRED)
find_path(BOOST_INCLUDE boost/asio.hpp REQUIRED)
find_program(FLATC flatc REQUIRED)

set(generated "${CMAKE_CURRENT_BINARY_DIR}/include/wire/messages_generated.h")
cmake_path(GET generated PARENT_PATH generated_folder)
add_custom_command(
  OUTPUT "${generated}"
  COMMAND ${FLATC} --cpp --cpp-std c++17 --gen-object-api --scoped-enums -o "${generated_folder}"
          "${CMAKE_CURRENT_SOURCE_DIR}/messages.fbs"
  DEPENDS messages.fbs)

millrace_library(wire base OpenSSL::SSL OpenSSL::Crypto)
target_sources(wire PUBLIC "${generated}")
target_include_directories(wire SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}/include" ${BOOST_INCLUDE})
set_source_files_properties(activations.cpp PROPERTIES COMPILE_OPTIONS -O3)
