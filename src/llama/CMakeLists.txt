millrace_library(llama base llama_cpp)
millrace_use_llama_internals(llama)
target_link_libraries(llama PRIVATE ${CMAKE_DL_LIBS})
