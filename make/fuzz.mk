FUZZ_SECONDS ?= 20
FUZZERS ?= $(patsubst tests/fuzz/%_fuzz.cpp,%,$(wildcard tests/fuzz/*_fuzz.cpp))
FUZZ := $(BUILD)/fuzz

.PHONY: fuzz fuzz-build

fuzz-build: test-environment configure
	@cmake -S . -B $(FUZZ) -G Ninja --log-level=WARNING --toolchain tests/fuzz/toolchain.cmake \
	  -DCMAKE_PREFIX_PATH=$(realpath $(ENV))
	@cmake --build $(FUZZ) --target $(FUZZERS:%=%_fuzz)

fuzz: $(FUZZERS:%=fuzz-%)

# The corpus is kept between runs. An input that fails is saved as build/fuzz/NAME-crash-*.
fuzz-%: fuzz-build
	@MILLRACE_LOG=error MILLRACE_FUZZ_CORPUS=$(FUZZ)/corpus/$* $(FUZZ)/tests/fuzz/$*_fuzz $(FUZZ)/corpus/$* \
	  -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=$(FUZZ)/$*- >$(FUZZ)/$*.log 2>&1 \
	  || { tail -n 80 $(FUZZ)/$*.log; exit 1; }
	@echo "$*: $$(grep DONE $(FUZZ)/$*.log)"
