.PHONY: architectures

architectures: configure
	@cmake --build $(BUILD)/cmake --target write_models compare_cuts
	@$(PYTHON) -m tests.architectures.table
