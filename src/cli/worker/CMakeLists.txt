file(GLOB sources CONFIGURE_DEPENDS *.cpp)
millrace_program(millrace-worker ${sources})
target_link_libraries(millrace-worker PRIVATE cli worker)
