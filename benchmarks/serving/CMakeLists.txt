add_executable(engine_speed engine_speed.cpp)
target_link_libraries(engine_speed PRIVATE engine)

add_executable(perplexity perplexity.cpp)
target_link_libraries(perplexity PRIVATE engine wire)

add_executable(relay relay.cpp)
target_link_libraries(relay PRIVATE wire Threads::Threads)

add_executable(throttle throttle.cpp)
target_link_libraries(throttle PRIVATE wire)

# gpu/CMakeLists.txt builds the same program without the environment.
add_executable(gpu_check gpu/gpu_check.cpp)
target_include_directories(gpu_check PRIVATE ${PROJECT_SOURCE_DIR}/tests/engine)
target_link_libraries(gpu_check PRIVATE engine)
