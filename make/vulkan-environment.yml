# Added to build/env by `make build GPU=vulkan`. The driver is the system's.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libvulkan-headers=1.4
  - libvulkan-loader=1.4
  # These three go together: an older optimiser refuses shaders that a newer compiler accepts.
  - glslang=16.3
  - shaderc=2026.2
  - spirv-tools=2026.2
  - spirv-headers=1.4
