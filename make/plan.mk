# TABLES picks some of: published flow served baselines ablations scale catalogue.
TABLES ?=

.PHONY: bench-plan

bench-plan: build
	@$(PYTHON) -m benchmarks.planning $(TABLES)
