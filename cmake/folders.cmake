# Lets `target` and its users write #include "<folder>/x.h" for the current folder alone. src/ itself is
# on no include path, so including a folder that a target does not link fails the build.
function(millrace_expose_folder target)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  set(root "${CMAKE_BINARY_DIR}/folders/${folder}")
  file(MAKE_DIRECTORY "${root}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${root}/${folder}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "${root}")
endfunction()

# A static library of every .cpp under the current folder, linked to the targets that follow the name.
function(millrace_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  millrace_expose_folder(${name})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

# A program in MILLRACE_BIN that `make build` builds.
function(millrace_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${MILLRACE_BIN}")
  add_dependencies(programs ${name})
endfunction()

# A GoogleTest program of every *_test.cpp in the current folder.
function(millrace_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name} ${sources})
  target_compile_options(${name} PRIVATE -O0)
  target_compile_definitions(${name} PRIVATE MILLRACE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main rapidcheck)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 600)
endfunction()

# Compiles `file` into `target` as `extern const std::string_view millrace::embedded::<symbol>`.
function(millrace_embed target symbol file)
  cmake_path(ABSOLUTE_PATH file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(READ "${file}" text)
  set(output "${CMAKE_CURRENT_BINARY_DIR}/${symbol}_generated.cpp")
  file(CONFIGURE OUTPUT "${output}" @ONLY CONTENT [[
#include <string_view>
namespace millrace::embedded {
extern const std::string_view @symbol@ = R"embedded(@text@)embedded";
}
]])
  target_sources(${target} PRIVATE "${output}")
endfunction()
