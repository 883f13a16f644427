millrace_library(sim plan report schedule)
set_source_files_properties(output.cpp page.cpp PROPERTIES COMPILE_OPTIONS -O1)
