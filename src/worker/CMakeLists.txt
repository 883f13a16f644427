millrace_library(worker cluster engine harvest_client import model sample schedule store wire)
