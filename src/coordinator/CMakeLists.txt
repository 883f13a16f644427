millrace_library(coordinator cluster model plan sample schedule tune wire)
