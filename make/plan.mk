# PLAN_TABLES picks some of: published flow served baselines ablations scale scaling catalogue experts regions together.
PLAN_TABLES ?=

.PHONY: bench-plan

bench-plan: build
	@cmake --build $(BUILD)/cmake --target catalogue_check
	@$(PYTHON) -m benchmarks.planning $(PLAN_TABLES)
