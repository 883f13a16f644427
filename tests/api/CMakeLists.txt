add_executable(scripted_server scripted_server.cpp)
target_compile_options(scripted_server PRIVATE -O0)
target_link_libraries(scripted_server PRIVATE api)
