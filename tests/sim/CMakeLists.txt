millrace_test(sim_test sim)
