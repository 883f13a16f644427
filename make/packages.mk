PREFIX ?= $(HOME)/.local

.PHONY: package-environment install portable-cpu package check-packages pip-wheel

package-environment: environment
	@scripts/environment.sh $(ENV) scripts/packages/environment.yml

# Tuned to this machine's processor. It needs neither the checkout nor build/ afterwards.
install: package-environment build
	@$(PYTHON) -m scripts.packages install "$(DESTDIR)$(PREFIX)"

portable-cpu: llama
	@scripts/packages/portable_cpu.sh $(BUILD)/llama-portable $(LLAMA_SOURCE)

# For any processor of this architecture, in build/dist.
package: package-environment build portable-cpu
	@rm -rf $(BUILD)/dist
	@$(PYTHON) -m scripts.packages package $(BUILD)/dist

check-packages: test-environment package
	$(PYTHON) -m pytest --verbose tests/packages/check_packages.py

# What `pip install` runs; see scripts/packages/backend.py.
pip-wheel: package-environment build
	@$(PYTHON) -m scripts.packages pip-wheel "$(WHEEL_DIR)"
