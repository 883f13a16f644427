millrace_test(engine_test engine)
add_executable(print_logits print_logits.cpp)
target_link_libraries(print_logits PRIVATE engine)
