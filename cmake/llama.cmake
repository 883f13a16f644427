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

# The chat part of llama.cpp's common library, without its downloads, flags and samplers. The linker drops the
# helpers that would need those.
set(common ${MILLRACE_LLAMA_SOURCE}/common)
file(GLOB chat_sources ${common}/chat*.cpp ${common}/jinja/*.cpp ${common}/parsers/*.cpp)
foreach(name common json json-schema json-schema-to-grammar log peg-parser trie unicode)
  list(APPEND chat_sources ${common}/${name}.cpp)
endforeach()
add_library(llama_chat STATIC ${chat_sources})
set_target_properties(llama_chat PROPERTIES UNITY_BUILD OFF CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
set_source_files_properties(${common}/chat-tts-norm.cpp ${common}/common.cpp PROPERTIES COMPILE_OPTIONS -O0)
# src/llama has its own versions of these two functions.
set_source_files_properties(${common}/chat.cpp PROPERTIES COMPILE_DEFINITIONS common_chat_tool_parameters=unused)
set_source_files_properties(${common}/json-schema-to-grammar.cpp PROPERTIES COMPILE_DEFINITIONS build_grammar=unused)
target_compile_options(llama_chat PRIVATE -O1 -w -ffunction-sections -fdata-sections)
target_include_directories(llama_chat SYSTEM PUBLIC ${common} PRIVATE ${MILLRACE_LLAMA_SOURCE}/vendor)
target_link_libraries(llama_chat PUBLIC llama_cpp)
target_link_options(llama_chat INTERFACE $<IF:$<PLATFORM_ID:Darwin>,LINKER:-dead_strip,LINKER:--gc-sections>)
