# gpu-check needs no network and no build/env: only CMake, Ninja, a C++20 compiler and the GPU's toolkit.
CHECKED_GPU := $(if $(filter none,$(GPU)),cuda,$(GPU))
GGML ?= $(BUILD)/ggml-$(CHECKED_GPU)
GPU_CHECK_FLAGS ?=
WITH_ANY_COMPILER := $(if $(wildcard $(ENV)/bin/c++),,env -u CC -u CXX)

.PHONY: gpu-check gpu-check-serving gpu-bundle vulkan-environment

gpu-check: gpu-check-serving gpu-check-harvest

gpu-check-serving:
ifeq ($(origin GGML),file)
	@$(WITH_ANY_COMPILER) scripts/ggml.sh $(GGML) $(BUILD)/deps $(CHECKED_GPU)
endif
	@$(WITH_ANY_COMPILER) cmake -S benchmarks/serving/gpu -B $(BUILD)/gpu-check-serving -G Ninja --fresh \
	  --log-level=WARNING -DCMAKE_PREFIX_PATH=$(abspath $(GGML))
	@cmake --build $(BUILD)/gpu-check-serving
	@$(BUILD)/gpu-check-serving/gpu_check $(GPU_CHECK_FLAGS)

gpu-bundle: configure harvest-deps
	@(git ls-files && ls -d build/deps/ggml-*.tar.gz build/deps/harvest) | tar -czf $(BUILD)/millrace-gpu-check.tar.gz -T -
	@du -h $(BUILD)/millrace-gpu-check.tar.gz

ifeq ($(GPU),vulkan)
export CMAKE_PREFIX_PATH := $(ENV)
configure gpu-check-serving: vulkan-environment
endif

vulkan-environment: environment
	@scripts/environment.sh $(ENV) make/vulkan-environment.yml
