find_package(highs REQUIRED)
millrace_library(plan cluster model schedule)
target_link_libraries(plan PRIVATE highs::highs)
