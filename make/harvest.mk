# TABLES is any of latency, cpu_training, emulated, parking, sweeps and serving.
TABLES ?= latency cpu_training emulated parking
# The Python that has PyTorch for this machine's GPU.
GPU_PYTHON ?= $(firstword $(filter-out $(ENV)/bin/%,$(shell which -a python3)) $(PYTHON))
# PyTorch cannot use the pretend GPU.
HARVEST_GPU_FLAGS ?= $(if $(filter pretend,$(GPU)),--device cpu)
HARVEST_DEPS := $(BUILD)/deps/harvest

.PHONY: python-path harvest-programs demo-harvest bench-harvest harvest-deps gpu-check-harvest

build build-all: python-path

python-path: environment
	@echo $(BUILD)/python >"$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/millrace.pth"

harvest-programs: test-environment configure
	@cmake --build $(BUILD)/cmake --target millrace-harvest _core harvest_examples harvest_emulator harvest_latency

demo-harvest: harvest-programs
	@$(PYTHON) -m examples.harvest.demo

bench-harvest: harvest-programs $(if $(filter serving,$(TABLES)),build)
	@status=0; for table in $(TABLES); do $(PYTHON) -m benchmarks.harvest.$$table || status=1; done; exit $$status

# The header-only libraries that harvesting needs, copied from the environment so that they can travel.
harvest-deps:
ifneq ($(wildcard $(ENV)/include/CLI),)
	@mkdir -p $(HARVEST_DEPS)
	@cd $(ENV) && cp -rL --parents include/CLI include/nlohmann include/spdlog include/sqlite3.h \
	  share/cmake/CLI11 share/cmake/nlohmann_json $(HARVEST_DEPS)
	@cp -rL $(ENV)/lib/python3.13/site-packages/nanobind $(HARVEST_DEPS)
endif

gpu-check-harvest: harvest-deps
	@$(if $(wildcard $(ENV)/bin/c++),,env -u CC -u CXX) cmake -S benchmarks/harvest/gpu -B $(BUILD)/gpu-check-harvest \
	  -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH=$(HARVEST_DEPS) -Dnanobind_DIR=$(HARVEST_DEPS)/nanobind/cmake \
	  -DPython_EXECUTABLE=$(GPU_PYTHON)
	@cmake --build $(BUILD)/gpu-check-harvest --target millrace-harvest _core
	@MILLRACE_BUILD=$(BUILD)/gpu-check-harvest $(GPU_PYTHON) -m benchmarks.harvest.gpu_check $(HARVEST_GPU_FLAGS) \
	  --results $(BUILD)/gpu-check/$(CHECKED_GPU)
	@MILLRACE_BUILD=$(BUILD)/gpu-check-harvest $(GPU_PYTHON) -m benchmarks.harvest.gpu_parking $(HARVEST_GPU_FLAGS)
