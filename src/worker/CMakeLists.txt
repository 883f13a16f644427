millrace_library(worker cluster engine harvest_client model_tuned sample schedule wire)
