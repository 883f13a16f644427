find_package(OpenSSL REQUIRED)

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

millrace_library(model base llama OpenSSL::Crypto)
target_sources(model PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families_generated.cpp)
millrace_embed(model kBuiltinShapes builtin_shapes.json)
