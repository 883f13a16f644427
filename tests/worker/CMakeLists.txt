millrace_test(worker_test worker)
