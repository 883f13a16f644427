#!/usr/bin/env bash
# Builds ggml's CPU back end for several kinds of processor, of which the best is loaded at run time, into
# BUILD_DIR/variants. Usage: portable_cpu.sh BUILD_DIR SOURCE_TREE
set -euo pipefail

build=$1
tree=$2
[[ $build/variants/.built -nt $tree ]] && exit 0
rm -rf "$build/variants" && mkdir -p "$build/variants"

build() { "$(dirname "$0")/../llama.sh" "$build" "$tree" none ggml -DNATIVE_CPU=OFF -DBACK_ENDS_ONLY=ON "$@"; }

# variant NAME FEATURE...
variant() {
  local feature features=()
  for feature in SSE42 AVX F16C FMA AVX2 BMI2 AVX512 AVX512_VNNI; do
    if [[ " $* " == *" $feature "* ]]; then features+=("-DGGML_$feature=ON"); else features+=("-DGGML_$feature=OFF"); fi
  done
  build "${features[@]}"
  mv "$build/bin/libggml-cpu.so" "$build/variants/libggml-cpu-$1.so"
}

if [[ $(uname -m) == x86_64 ]]; then
  # Three of ggml's fourteen variants, each of which takes a minute to build.
  variant baseline
  variant avx2 SSE42 AVX F16C FMA AVX2 BMI2
  variant avx512 SSE42 AVX F16C FMA AVX2 BMI2 AVX512 AVX512_VNNI
else
  build -DGGML_CPU_ALL_VARIANTS=ON
  cp "$build"/bin/libggml-cpu-*.so "$build/variants"
fi
touch "$build/variants/.built"
