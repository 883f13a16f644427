millrace_library(coordinator cluster engine model plan sample schedule tune wire)
