SCHEDULES ?= 10000
FIRST_SEED ?= 0

.PHONY: fault-schedules

fault-schedules: configure
	@cmake --build $(BUILD)/cmake --target fault_schedules pool_schedules
	@$(BUILD)/cmake/tests/schedule/fault_schedules $(SCHEDULES) $(FIRST_SEED)
	@$(BUILD)/cmake/tests/coordinator/pool_schedules $(SCHEDULES) $(FIRST_SEED)
