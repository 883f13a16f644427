millrace_library(tune plan sim)
