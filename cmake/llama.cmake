# llama.cpp as scripts/llama.sh built it. Its back ends are not linked, but loaded at run time.
set(MILLRACE_LLAMA "${PROJECT_SOURCE_DIR}/build/llama" CACHE PATH "Where llama.cpp was built")
set(MILLRACE_LLAMA_SOURCE "${PROJECT_SOURCE_DIR}/build/deps/llama.cpp" CACHE PATH "llama.cpp's source")

add_library(llama_cpp INTERFACE)
foreach(name llama ggml ggml-base)
  target_link_libraries(llama_cpp INTERFACE "${MILLRACE_LLAMA}/bin/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
target_include_directories(llama_cpp SYSTEM INTERFACE ${MILLRACE_LLAMA_SOURCE}/include
                           ${MILLRACE_LLAMA_SOURCE}/ggml/include)
list(PREPEND CMAKE_BUILD_RPATH "${MILLRACE_LLAMA}/bin")

# For src/llama, and for the test program that writes llama.cpp's own test models.
function(millrace_use_llama_internals target)
  target_include_directories(${target} SYSTEM PRIVATE ${MILLRACE_LLAMA_SOURCE}/src ${MILLRACE_LLAMA_SOURCE}/ggml/src)
  target_compile_options(${target} PRIVATE -fno-access-control)
  target_compile_definitions(${target} PRIVATE LLAMA_MAX_SEQ=1024) # As in cmake/llama/CMakeLists.txt.
endfunction()
