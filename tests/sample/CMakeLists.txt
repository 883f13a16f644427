millrace_test(sample_test sample)
