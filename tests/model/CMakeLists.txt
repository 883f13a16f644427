millrace_test(model_test model)
