millrace_library(cluster base)
