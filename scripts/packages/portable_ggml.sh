#!/usr/bin/env bash
# Builds ggml as shared libraries with several sets of CPU kernels, of which it loads the best at run time.
# Usage: portable_ggml.sh PREFIX SOURCE_TREE [none|cuda|vulkan]
set -euo pipefail

prefix=$1
tree=$2
gpu=${3:-none}
stamp="$prefix/.built-$(basename "$tree")"
[[ -e $stamp ]] && exit 0
[[ -d $tree ]] || { echo "error: packages need ggml's source, which is not at $tree" >&2 && exit 1; }

options=(-DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib
  -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF -DGGML_LLAMAFILE=ON
  -DGGML_BLAS=OFF -DGGML_BUILD_TESTS=OFF -DGGML_BUILD_EXAMPLES=OFF)
[[ $gpu == none ]] || options+=("-DGGML_${gpu^^}=ON")

build() {
  {
    cmake -S "$tree" -B "$prefix.build" -G Ninja "${options[@]}" "$@" &&
      cmake --build "$prefix.build" --target install
  } >"$prefix.log" 2>&1 || { tail -n 40 "$prefix.log" >&2 && exit 1; }
}

# variant NAME FEATURE...
variant() {
  local feature features=()
  [[ -e $prefix/bin/libggml-cpu-$1.so ]] && return
  echo "Building ggml's $1 kernels" >&2
  for feature in SSE42 AVX F16C FMA AVX2 BMI2 AVX512 AVX512_VNNI; do
    if [[ " $* " == *" $feature "* ]]; then features+=("-DGGML_$feature=ON"); else features+=("-DGGML_$feature=OFF"); fi
  done
  build "${features[@]}"
  mv "$prefix/bin/libggml-cpu.so" "$prefix/bin/libggml-cpu-$1.so"
}

if [[ $(uname -m) == x86_64 ]]; then
  # Three of ggml's fourteen variants, each of which takes a minute to build.
  variant baseline
  variant avx2 SSE42 AVX F16C FMA AVX2 BMI2
  variant avx512 SSE42 AVX F16C FMA AVX2 BMI2 AVX512 AVX512_VNNI
else
  build -DGGML_CPU_ALL_VARIANTS=ON
fi
touch "$stamp"
