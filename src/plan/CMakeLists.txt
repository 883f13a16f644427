find_package(highs REQUIRED)
millrace_library(plan cluster model)
target_link_libraries(plan PRIVATE highs::highs)
set_source_files_properties(layout.cpp plan_json.cpp present.cpp PROPERTIES COMPILE_OPTIONS -O1)
