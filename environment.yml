# What `make build` needs. tests/environment.yml adds what the tests and linters need.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler=2.0.0
  - cxx-compiler=2.0.0
  - cmake=4
  - ninja
  - ccache
  - patch
  - python=3.13
  - pip
  - highs=1.15.1
  - libboost-headers=1.91.0
  - openssl=3.6
  - flatbuffers=25.12.19
  - libcurl=8
  - libutf8proc=2.11.3
  - nlohmann_json=3.12.0
  - tomlplusplus=3.3.0
  - cli11=2.7.2
  - spdlog=1.17.0
  - libsqlite=3
  - prometheus-cpp=1.3.0
  - libjpeg-turbo=3.2.0
  - nanobind=2.12.0
  - gtest=1.17.0
  - rapidcheck=2023.4.13
