millrace_library(schedule base)
