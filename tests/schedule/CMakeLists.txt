millrace_test(schedule_test schedule)

add_executable(fault_schedules fault_schedules.cpp)
target_compile_options(fault_schedules PRIVATE -O1)
target_link_libraries(fault_schedules PRIVATE toy)
add_test(NAME fault_schedules COMMAND fault_schedules 400)
# A flood's request is next by its share, while another key's waits for the same room. They must not take turns for ever.
add_test(NAME fault_schedule_with_a_flood COMMAND fault_schedules 1 66592)
set_tests_properties(fault_schedule_with_a_flood PROPERTIES TIMEOUT 60)
