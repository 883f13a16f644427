PREFIX ?= $(HOME)/.local
PORTABLE_GGML := $(BUILD)/ggml-portable-$(GPU)
GGML_VERSION = $(shell sed -n 's/^version=//p' scripts/ggml.sh)

.PHONY: package-environment install package check-packages pip-wheel

package-environment: environment
	@scripts/environment.sh $(ENV) scripts/packages/environment.yml

# Tuned to this machine's processor. It needs neither the checkout nor build/ afterwards.
install: package-environment build
	@$(PYTHON) -m scripts.packages install "$(DESTDIR)$(PREFIX)"

# For any processor of this architecture, in build/dist.
package: package-environment build
	@scripts/packages/portable_ggml.sh $(PORTABLE_GGML) $(BUILD)/deps/ggml-$(GGML_VERSION) $(GPU)
	@cmake $(BUILD)/cmake --log-level=WARNING -DMILLRACE_PORTABLE_GGML=$(PORTABLE_GGML)
	@cmake --build $(BUILD)/cmake --target portable-worker
	@rm -rf $(BUILD)/dist
	@$(PYTHON) -m scripts.packages package $(BUILD)/dist

check-packages: test-environment package
	$(PYTHON) -m pytest --verbose tests/packages/check_packages.py

# What `pip install` runs; see scripts/packages/backend.py.
pip-wheel: package-environment build
	@$(PYTHON) -m scripts.packages pip-wheel "$(WHEEL_DIR)"
