millrace_library(worker cluster engine harvest_client model sample schedule wire)
