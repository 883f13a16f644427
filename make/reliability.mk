.PHONY: bench-faults soak tsan

bench-faults: build
	$(PYTHON) -m benchmarks.reliability.faults
	$(PYTHON) -m benchmarks.reliability.slowdown
	$(PYTHON) -m benchmarks.reliability.crowd

soak: build
	$(PYTHON) -m benchmarks.reliability.soak

# Runs the threaded programs' tests under ThreadSanitizer; any report fails it.
TSAN := $(BUILD)/tsan
tsan: test-environment build-all
	cmake --preset tsan --log-level=WARNING
	cmake --build $(TSAN) --target millrace millrace-worker wire_test
	rm -f $(TSAN)/report.*
	export TSAN_OPTIONS=log_path=$(TSAN)/report && $(TSAN)/tests/wire/wire_test && \
	  MILLRACE_BIN=$(TSAN)/bin $(PYTHON) -m pytest tests/serving/test_threads.py tests/serving/test_store.py \
	  -k "test_threads or evicted or (outlives and (dense or delta))"
	! cat $(TSAN)/report.* 2>/dev/null | grep .
