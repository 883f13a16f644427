# Installed in build/emulation by `make check-kernels`.
name: millrace-emulation
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-aarch64=15.2
  - qemu-execve-aarch64=10.2
  - simde=0.8.2
