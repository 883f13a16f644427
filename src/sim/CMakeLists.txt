millrace_library(sim plan report schedule)
