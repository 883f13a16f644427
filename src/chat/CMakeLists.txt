millrace_library(chat base llama_cpp)
millrace_use_llama_internals(chat)
target_link_libraries(chat PRIVATE llama_chat)
set_target_properties(chat PROPERTIES UNITY_BUILD OFF)
