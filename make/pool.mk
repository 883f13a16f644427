.PHONY: bench-pool

# The first needs 25 GB of free disk.
bench-pool: test-environment build
	@cmake --build $(BUILD)/cmake --target random_model
	@status=0; for name in weights idle_time kills; do $(PYTHON) -m benchmarks.pool.$$name || status=1; done; exit $$status
