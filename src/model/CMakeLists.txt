# Built once for each copy of ggml (see cmake/ggml.cmake). Only types.cpp calls it, so the rest is shared.
find_package(OpenSSL REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/types\\.cpp$")
add_library(model_objects OBJECT ${sources})
millrace_expose_folder(model_objects)
target_link_libraries(model_objects PUBLIC base OpenSSL::Crypto)

add_library(model STATIC types.cpp)
target_link_libraries(model PUBLIC model_objects stock_ggml)
add_library(model_tuned STATIC types.cpp)
target_link_libraries(model_tuned PUBLIC model_objects tuned_ggml)
