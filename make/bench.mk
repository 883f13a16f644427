# make bench CASES="single rpc" BENCH_FLAGS="--repeats 5" LLAMA_CPP=/path/to/llama.cpp/build/bin
CASES ?=
BENCH_FLAGS ?=
LLAMA_CPP ?=

.PHONY: bench

bench: test-environment build
	@cmake --build $(BUILD)/cmake --target relay throttle perplexity engine_speed random_model limits
	@$(PYTHON) -m benchmarks.serving $(CASES) $(BENCH_FLAGS) $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP))
