# PLAN_TABLES picks some of: published flow served baselines ablations scale catalogue experts.
PLAN_TABLES ?=

.PHONY: bench-plan

bench-plan: build
	@$(PYTHON) -m benchmarks.planning $(PLAN_TABLES)
