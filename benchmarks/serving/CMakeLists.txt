add_executable(engine_speed engine_speed.cpp)
target_link_libraries(engine_speed PRIVATE engine)

add_executable(perplexity perplexity.cpp)
target_link_libraries(perplexity PRIVATE engine wire)

add_executable(random_model random_model.cpp)
target_link_libraries(random_model PRIVATE engine)

add_executable(relay relay.cpp)
target_link_libraries(relay PRIVATE wire Threads::Threads)

add_executable(throttle throttle.cpp)
target_link_libraries(throttle PRIVATE wire)

# It needs AVX2 or ARM's dot products, so only `make bench` builds it.
add_executable(limits EXCLUDE_FROM_ALL limits.cpp)
target_link_libraries(limits PRIVATE engine Threads::Threads)
target_compile_options(limits PRIVATE -O3 -march=native -Wno-psabi)
