find_package(SQLite3 REQUIRED)
millrace_library(database base)
target_include_directories(database SYSTEM PRIVATE ${SQLite3_INCLUDE_DIRS})
target_link_libraries(database PRIVATE ${SQLite3_LIBRARIES})
