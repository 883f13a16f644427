# From the unpacked bundle, gpu-check needs no network and no build/env: only CMake, Ninja, Python, a C++ compiler
# and the GPU's toolkit. Each of its steps can be run by itself.
CHECKED_GPU := $(if $(filter none,$(GPU)),cuda,$(GPU))
GPU_CHECK_FLAGS ?=
GPU_PROGRAMS := $(BUILD)/gpu-programs
HAS_ENV := $(wildcard $(ENV)/bin/c++)
RUN_GPU_CHECK := MILLRACE_BIN=$(GPU_PROGRAMS)/bin python3 -m benchmarks.serving.gpu_check

.PHONY: gpu-check gpu-check-build gpu-check-logits gpu-check-serving gpu-programs gpu-bundle vulkan-environment

gpu-check: gpu-check-build gpu-check-logits gpu-check-serving gpu-check-harvest

gpu-check-build: $(if $(HAS_ENV),gpu-programs)
	@$(if $(HAS_ENV),,env -u CC -u CXX) scripts/llama.sh $(BUILD)/llama-$(CHECKED_GPU) $(LLAMA_SOURCE) $(CHECKED_GPU) \
	  ggml-$(CHECKED_GPU) -DBACK_ENDS_ONLY=ON
	@cp -r $(BUILD)/llama-$(CHECKED_GPU)/bin/gpu $(GPU_PROGRAMS)/lib/millrace/

gpu-check-logits gpu-check-serving:
	@$(RUN_GPU_CHECK) $(@:gpu-check-%=%) --device $(CHECKED_GPU):0 $(GPU_CHECK_FLAGS)

gpu-programs: package-environment build portable-cpu
	@cmake --build $(BUILD)/cmake --target random_model write_models compare_cuts
	@scripts/llama.sh $(BUILD)/llama $(LLAMA_SOURCE) none llama-server
	@$(PYTHON) -m scripts.packages gpu-programs $(GPU_PROGRAMS)

gpu-bundle: gpu-programs harvest-deps
	@(git ls-files && ls -d build/gpu-programs build/deps/llama.cpp/ggml build/deps/harvest) | \
	  tar -cJf $(BUILD)/millrace-gpu-check.tar.xz -T -
	@du -h $(BUILD)/millrace-gpu-check.tar.xz

ifeq ($(GPU),vulkan)
export CMAKE_PREFIX_PATH := $(ENV)
llama: vulkan-environment
endif

vulkan-environment: environment
	@scripts/environment.sh $(ENV) make/vulkan-environment.yml
