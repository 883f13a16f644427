find_package(OpenSSL REQUIRED)
millrace_library(store base wire)
target_link_libraries(store PRIVATE OpenSSL::Crypto)
