# Built once for each copy of ggml (see cmake/ggml.cmake). Only types.cpp calls it, so the rest is shared.
find_package(OpenSSL REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/types\\.cpp$")

file(GLOB family_files CONFIGURE_DEPENDS families/*.cpp)
foreach(family_file IN LISTS family_files)
  cmake_path(GET family_file STEM family)
  string(APPEND declarations "Family ${family}_family();\n")
  string(APPEND calls "${family}_family(), ")
endforeach()
file(CONFIGURE OUTPUT families_generated.cpp @ONLY CONTENT [[
#include "model/family.h"
namespace millrace::model {
@declarations@
const std::vector<Family>& families() {
  static const std::vector<Family> kAll{@calls@};
  return kAll;
}
}
]])

add_library(model_objects OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/families_generated.cpp)
millrace_expose_folder(model_objects)
target_link_libraries(model_objects PUBLIC base OpenSSL::Crypto)

add_library(model STATIC types.cpp)
target_link_libraries(model PUBLIC model_objects stock_ggml)
add_library(model_tuned STATIC types.cpp)
target_link_libraries(model_tuned PUBLIC model_objects tuned_ggml)
