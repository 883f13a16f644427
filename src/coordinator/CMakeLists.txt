millrace_library(coordinator cluster engine model plan sample schedule sim tune wire)
