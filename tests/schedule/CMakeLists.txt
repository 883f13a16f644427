millrace_test(schedule_test schedule)

add_executable(fault_schedules fault_schedules.cpp model_worker.cpp)
target_compile_options(fault_schedules PRIVATE -O1)
target_link_libraries(fault_schedules PRIVATE schedule)
add_test(NAME fault_schedules COMMAND fault_schedules 400)
