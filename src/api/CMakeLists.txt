find_package(OpenSSL REQUIRED)
find_library(PROMETHEUS_CORE prometheus-cpp-core REQUIRED)

millrace_library(api base coordinator database grammar text)
target_link_libraries(api PRIVATE report OpenSSL::SSL ${PROMETHEUS_CORE})
millrace_embed(api kDashboardBody dashboard/body.html)
millrace_embed(api kDashboardStyle dashboard/style.css)
millrace_embed(api kDashboardCluster dashboard/cluster.js)
millrace_embed(api kDashboardChat dashboard/chat.js)
