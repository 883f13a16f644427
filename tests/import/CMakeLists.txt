find_library(LLAMA_LIBRARY llama REQUIRED)
add_executable(llama_probe llama_probe.cpp)
target_link_libraries(llama_probe PRIVATE ${LLAMA_LIBRARY} stock_ggml)
