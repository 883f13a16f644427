add_executable(llama_probe llama_probe.cpp)
target_link_libraries(llama_probe PRIVATE llama)
