# Added to build/env by `make test` and `make lint`, with requirements.txt beside it.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch-cpu=2.14.1
  - clang-tools=22.1.0
  - clang-22=22.1.0  # The compiler's own headers, which clang-tidy needs, and libFuzzer.
  - zsh=5.9  # For the tests of the shells' completions.
  - fish=4
