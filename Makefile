# Everything is installed and built under build/. Nothing here needs root.
SHELL := bash
GPU ?= none
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BUILD := $(CURDIR)/build
ENV := $(BUILD)/env
PYTHON := $(ENV)/bin/python
LLAMA_SOURCE := $(BUILD)/deps/llama.cpp
export PATH := $(ENV)/bin:$(PATH)
export CC := $(ENV)/bin/cc
export CXX := $(ENV)/bin/c++
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Another checkout of the same sources then hits the compiler cache.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: build environment test-environment llama configure build-all demo test lint format clean

build: configure
	@cmake --build $(BUILD)/cmake --target programs

environment:
	@mkdir -p $(BUILD)
	@scripts/environment.sh $(ENV) environment.yml

test-environment: environment
	@scripts/environment.sh $(ENV) tests/environment.yml tests/requirements.txt

llama: environment
	@scripts/llama_source.sh $(BUILD)/deps
	@scripts/llama.sh $(BUILD)/llama $(LLAMA_SOURCE) $(GPU) llama

configure: llama
	@cmake -S . -B $(BUILD)/cmake -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH=$(realpath $(ENV)) \
	  -DMILLRACE_BIN=$(BUILD)/bin

build-all: configure
	@cmake --build $(BUILD)/cmake

demo: build
	@$(PYTHON) scripts/demo.py

test: test-environment build-all
	ctest --test-dir $(BUILD)/cmake --output-on-failure
	$(PYTHON) -m pytest

lint: test-environment build-all
	$(PYTHON) -m scripts.lint

format: test-environment
	$(PYTHON) -m scripts.lint --format

clean:
	rm -rf $(BUILD)/cmake $(BUILD)/bin

include $(wildcard make/*.mk)
