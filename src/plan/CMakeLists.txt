millrace_library(plan cluster)
