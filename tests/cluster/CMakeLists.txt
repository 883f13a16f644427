millrace_test(cluster_test cluster)
