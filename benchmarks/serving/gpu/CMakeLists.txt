# The engine and its check as a project of their own, for a machine with a GPU, a C++20 compiler and no network.
cmake_minimum_required(VERSION 3.25)
project(millrace_gpu_check LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(ggml REQUIRED)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
file(GLOB_RECURSE engine CONFIGURE_DEPENDS ${root}src/engine/*.cpp)
list(FILTER engine EXCLUDE REGEX "/(load|measure|timed)\\.cpp$")
set(base error system text units)
list(TRANSFORM base REPLACE ".+" "${root}src/base/\\0.cpp")
include(${root}src/engine/cpu/kernels.cmake)

add_executable(gpu_check gpu_check.cpp ${engine} ${base})
target_include_directories(gpu_check PRIVATE ${root}src ${root}tests/engine)
target_compile_definitions(gpu_check PRIVATE MILLRACE_VERSION="gpu-check" MILLRACE_PLAIN_LOG)
target_compile_options(gpu_check PRIVATE -O2)
target_link_libraries(gpu_check PRIVATE ggml::ggml ggml::ggml-base)
