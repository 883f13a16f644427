file(GLOB checks CONFIGURE_DEPENDS *.cpp)
add_executable(check_kernels ${checks})
target_link_libraries(check_kernels PRIVATE engine)
add_test(NAME kernels COMMAND check_kernels)
