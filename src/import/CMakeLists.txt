find_package(CURL REQUIRED)
millrace_library(import model CURL::libcurl)
