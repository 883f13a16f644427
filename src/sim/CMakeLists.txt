millrace_library(sim plan schedule)
