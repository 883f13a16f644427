# From the unpacked bundle, gpu-check needs no network and no build/env: only CMake, Ninja, Python, a C++ compiler
# and the GPU's toolkit. Each of its steps can be run by itself, and goes on where it stopped.
CHECKED_GPU := $(if $(filter none,$(GPU)),cuda,$(GPU))
GPU_CHECK_FLAGS ?= $(if $(filter pretend,$(GPU)),--small)
GPU_PROGRAMS := $(BUILD)/gpu-programs
GPU_BUNDLE := $(BUILD)/millrace-gpu-check.tar.xz
MOST_BUNDLE_MIB := 55
HAS_ENV := $(wildcard $(ENV)/bin/c++)
# The steps that matter most come first.
GPU_STEPS := $(addprefix gpu-check-,logits dense serving experts hybrid kernels)

.PHONY: gpu-check gpu-check-build $(GPU_STEPS) gpu-programs gpu-bundle vulkan-environment check-cuda bench-gpu-counts

# A step that fails does not keep the later ones from being measured.
gpu-check: gpu-check-build
	@failed=; for step in $(GPU_STEPS) gpu-check-harvest; do $(MAKE) --no-print-directory $$step || failed="$$failed $$step"; done; \
	  [ -z "$$failed" ] || { echo "These steps failed:$$failed"; exit 1; }

gpu-check-build: $(if $(HAS_ENV),gpu-programs)
ifeq ($(CHECKED_GPU),pretend)
	@cp -rT $(GPU_PROGRAMS)/lib/millrace/pretend $(GPU_PROGRAMS)/lib/millrace/gpu
else
	@$(if $(HAS_ENV),,env -u CC -u CXX) scripts/llama.sh $(BUILD)/llama-$(CHECKED_GPU) $(LLAMA_SOURCE) $(CHECKED_GPU) \
	  ggml-$(CHECKED_GPU) -DBACK_ENDS_ONLY=ON
	@cp -r $(BUILD)/llama-$(CHECKED_GPU)/bin/gpu $(GPU_PROGRAMS)/lib/millrace/
endif

$(GPU_STEPS):
	@MILLRACE_BIN=$(GPU_PROGRAMS)/bin python3 -m benchmarks.gpu.check $(@:gpu-check-%=%) --device $(CHECKED_GPU):0 \
	  --results $(BUILD)/gpu-check/$(CHECKED_GPU) $(GPU_CHECK_FLAGS)

gpu-programs: package-environment build portable-cpu
	@cmake --build $(BUILD)/cmake --target random_model write_models compare_cuts ggml-pretend
	@scripts/llama.sh $(BUILD)/llama $(LLAMA_SOURCE) none llama-server
	@$(PYTHON) -m scripts.packages gpu-programs $(GPU_PROGRAMS)

gpu-bundle: gpu-programs harvest-deps
	@scripts/nvml_header.sh $(BUILD)/deps/nvml
	@(git ls-files && ls -d build/gpu-programs build/deps/{llama.cpp/ggml,harvest,nvml}) | tar -cJf $(GPU_BUNDLE) -T -
	@du -m $(GPU_BUNDLE)
	@[ $$(wc -c <$(GPU_BUNDLE)) -lt $$(($(MOST_BUNDLE_MIB) << 20)) ] || \
	  { echo "error: the bundle must be under $(MOST_BUNDLE_MIB) MiB" >&2; exit 1; }

# Configures the CUDA back end, and compiles the one file that includes most of the toolkit.
check-cuda: llama
	CUDAARCHS=90-real scripts/llama.sh $(BUILD)/llama-cuda-check $(LLAMA_SOURCE) cuda \
	  ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir/ggml-cuda.cu.o -DBACK_ENDS_ONLY=ON

bench-gpu-counts: test-environment build
	@cmake --build $(BUILD)/cmake --target random_model ggml-pretend
	@status=0; for table in counts stalls shortlists; do $(PYTHON) -m benchmarks.gpu.$$table || status=1; done; exit $$status

ifeq ($(GPU),vulkan)
export CMAKE_PREFIX_PATH := $(ENV)
llama: vulkan-environment
endif

vulkan-environment: environment
	@scripts/environment.sh $(ENV) make/vulkan-environment.yml
