millrace_library(server api coordinator import model text wire)
