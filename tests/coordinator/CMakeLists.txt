# The toy model, on which seeded schedules run the real worker's code.
add_library(toy STATIC toy_engine.cpp toy_machine.cpp toy_models.cpp world.cpp)
target_compile_options(toy PRIVATE -O2)
target_include_directories(toy PUBLIC .)
target_link_libraries(toy PUBLIC coordinator worker)

millrace_test(coordinator_test toy)

add_executable(pool_schedules pool_schedules.cpp)
target_compile_options(pool_schedules PRIVATE -O1)
target_link_libraries(pool_schedules PRIVATE toy)
add_test(NAME pool_schedules COMMAND pool_schedules 4000)
