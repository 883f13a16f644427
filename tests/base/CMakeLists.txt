millrace_test(base_test base)
