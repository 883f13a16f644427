# A back end for ggml, which programs load if GGML_BACKEND_PATH names it. docs/gpu.md describes it.
add_library(ggml-pretend MODULE counts.cpp device.cpp hollow.cpp memory.cpp settings.cpp stream.cpp)
target_link_libraries(ggml-pretend PRIVATE llama_cpp)
millrace_use_llama_internals(ggml-pretend)
