.PHONY: xgrammar test-tools check-clients bench-api sweep

configure: xgrammar
test-environment: test-tools

xgrammar: environment
	@scripts/xgrammar.sh $(BUILD)/deps

test-tools: llama
	@scripts/llama.sh $(BUILD)/llama $(LLAMA_SOURCE) $(GPU) llama-quantize llama-gguf-split
	@scripts/test_tools.sh $(BUILD)/deps

CLIENTS := $(BUILD)/deps/clients
TRAINERS := $(BUILD)/deps/trainers

# The latest clients and trainers, each in an environment that borrows the rest from build/env.
check-clients: test-environment build
	$(PYTHON) -m venv --system-site-packages $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement benchmarks/api/requirements.txt
	$(CLIENTS)/bin/python -m benchmarks.api.clients
	$(CLIENTS)/bin/python -m benchmarks.api.agents
	$(CLIENTS)/bin/python -m benchmarks.api.coding_agents
	$(CLIENTS)/bin/python -m benchmarks.api.evaluation
	$(CLIENTS)/bin/python -m benchmarks.pool.models
	$(PYTHON) -m venv --system-site-packages $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet --requirement benchmarks/harvest/requirements.txt
	$(TRAINERS)/bin/python -m benchmarks.harvest.megatron_core
	$(TRAINERS)/bin/python -m benchmarks.harvest.torchtitan_llama

bench-api: test-environment build
	$(PYTHON) -m benchmarks.api.overload
	$(PYTHON) -m benchmarks.api.prefix_cache
	$(PYTHON) -m benchmarks.api.schemas

SWEEP_REQUESTS ?= 1000000
SWEEP_SEED ?= 1

# The sweep of spoiled requests and the generated tool calls of `make test`, at full size.
sweep: test-environment build-all
	MILLRACE_SWEEP_REQUESTS=$(SWEEP_REQUESTS) MILLRACE_SWEEP_SEED=$(SWEEP_SEED) MILLRACE_CALLS_PER_TEMPLATE=140 \
	  $(PYTHON) -m pytest --capture=no tests/api/test_calls.py tests/serving/test_malformed.py
