# Links nothing shared, so that the worker and the harvest manager can be copied to any machine.
millrace_library(base nlohmann_json::nlohmann_json Threads::Threads)
find_path(SPDLOG_INCLUDE spdlog/spdlog.h REQUIRED)
target_include_directories(base SYSTEM PRIVATE ${SPDLOG_INCLUDE})
target_compile_definitions(base PRIVATE MILLRACE_VERSION="${PROJECT_VERSION}")
