millrace_library(llama base llama_cpp)
millrace_use_llama_internals(llama)
target_link_libraries(llama PRIVATE llama_chat ${CMAKE_DL_LIBS})
# Apart from the rest, so that a worker links none of the chat code.
set_source_files_properties(chat.cpp chat_arguments.cpp chat_parser.cpp chat_syntax.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
