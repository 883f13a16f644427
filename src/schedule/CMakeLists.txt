find_package(OpenSSL REQUIRED)
millrace_library(schedule base)
target_link_libraries(schedule PRIVATE OpenSSL::Crypto)
