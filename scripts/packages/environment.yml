# Added to build/env by `make install` and `make package`.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - patchelf=0.19
  - rattler-build=0.63
  - wheel
