EMULATION := $(BUILD)/emulation
ARM := $(EMULATION)/bin/aarch64-conda-linux-gnu
CONFIGURE_EMULATED := cmake -S tests/kernels/emulated -G Ninja --log-level=WARNING -DLLAMA_SOURCE=$(LLAMA_SOURCE)

.PHONY: check-kernels

# On x86-64 Linux: the kernels for ARM under QEMU, and those for VNNI with their instructions written out.
check-kernels: llama
	@scripts/environment.sh $(EMULATION) tests/kernels/emulated/environment.yml
	@$(CONFIGURE_EMULATED) -B $(BUILD)/kernels-x86 -DSIMDE=$(EMULATION)/include
	@CC=$(ARM)-cc CXX=$(ARM)-c++ $(CONFIGURE_EMULATED) -B $(BUILD)/kernels-arm -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=$(EMULATION)/bin/qemu-execve-aarch64
	@for tree in $(BUILD)/kernels-{arm,x86}; do cmake --build $$tree && ctest --test-dir $$tree --output-on-failure --timeout 300 || exit 1; done
