find_package(OpenSSL REQUIRED)
find_library(PROMETHEUS_CORE prometheus-cpp-core REQUIRED)

millrace_library(api base coordinator text)
target_link_libraries(api PRIVATE OpenSSL::SSL ${PROMETHEUS_CORE})
