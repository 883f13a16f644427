find_package(CURL REQUIRED)
millrace_library(bench base sim)
target_link_libraries(bench PRIVATE CURL::libcurl)
