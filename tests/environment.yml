# Added to build/env by `make test` and `make lint`, with requirements.txt beside it.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch-cpu=2.14.1
  - clang-tools=22.1.0
