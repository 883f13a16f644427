add_executable(engine_speed engine_speed.cpp)
target_link_libraries(engine_speed PRIVATE engine)
