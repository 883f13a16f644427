# Two copies of ggml, which no program may mix:
#   stock_ggml  the environment's, which libllama needs; `millrace` reads GGUF files with it
#   tuned_ggml  built for this CPU by scripts/ggml.sh; `millrace-worker` computes with it
find_library(STOCK_GGML_BASE ggml-base REQUIRED)
add_library(stock_ggml INTERFACE)
target_link_libraries(stock_ggml INTERFACE ${STOCK_GGML_BASE})

add_library(tuned_ggml INTERFACE)
if(EXISTS "${MILLRACE_GGML}/lib/cmake/ggml")
  file(REAL_PATH "${MILLRACE_GGML}" tuned_prefix)
  set(ggml_DIR "${tuned_prefix}/lib/cmake/ggml" CACHE PATH "" FORCE)
  block(SCOPE_FOR VARIABLES)
    list(PREPEND CMAKE_PREFIX_PATH "${tuned_prefix}")
    find_package(ggml REQUIRED)
    include(${CMAKE_CURRENT_LIST_DIR}/ggml_gpu.cmake)
  endblock()
  # Not a system path, so that its headers come before the environment's.
  get_directory_property(imported IMPORTED_TARGETS)
  list(FILTER imported INCLUDE REGEX "^ggml::")
  set_target_properties(${imported} PROPERTIES SYSTEM OFF)
  target_link_libraries(tuned_ggml INTERFACE ggml::ggml ggml::ggml-base)
else()
  message(WARNING "No tuned ggml: workers will run the environment's ggml, without vector kernels")
  find_library(STOCK_GGML ggml REQUIRED)
  target_link_libraries(tuned_ggml INTERFACE ${STOCK_GGML} stock_ggml)
endif()
