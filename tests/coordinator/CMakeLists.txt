millrace_test(coordinator_test coordinator)

add_executable(pool_schedules pool_schedules.cpp pretend_worker.cpp)
target_compile_options(pool_schedules PRIVATE -O1)
target_link_libraries(pool_schedules PRIVATE coordinator)
add_test(NAME pool_schedules COMMAND pool_schedules 300)
# A new division leaves a model only a worker that is on probation.
add_test(NAME pool_schedule_with_probation COMMAND pool_schedules 1 47139)
