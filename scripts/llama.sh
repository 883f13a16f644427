#!/usr/bin/env bash
# Builds targets of llama.cpp (see cmake/llama) into BUILD_DIR/bin. A GPU's back end, once asked for, stays.
# Usage: llama.sh BUILD_DIR SOURCE_TREE none|cuda|vulkan|metal|pretend TARGET... [-DOPTION=VALUE...]
set -euo pipefail

build=$1
options=(-DLLAMA_SOURCE="$2")
case $3 in
  none | pretend) ;;
  cuda)
    "$(dirname "$0")/nvml_header.sh" "$(dirname "$2")/nvml"
    # ggml would build for eight architectures, and sets them before CMake would read $CUDAARCHS.
    if nvidia-smi --list-gpus >/dev/null 2>&1; then : "${CUDAARCHS:=native}"; fi
    options+=(-DGGML_CUDA=ON ${CUDAARCHS:+"-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS"})
    ;;
  vulkan) options+=(-DGGML_VULKAN=ON) ;;
  metal) options+=(-DGGML_METAL=ON) ;;
  *) echo "error: GPU must be cuda, vulkan or metal, not '$3'" >&2 && exit 2 ;;
esac
targets=()
for word in "${@:4}"; do
  if [[ $word == -D* ]]; then options+=("$word"); else targets+=("$word"); fi
done

mkdir -p "$build"
[[ -e $build/build.ninja ]] || echo "Building llama.cpp (${targets[*]}); the log is $build/log" >&2
build_all() {
  # The tree is not a repository, and must not take the version of one that it lies in.
  GIT_CEILING_DIRECTORIES=$(dirname "$1") cmake -S "$(dirname "$0")/../cmake/llama" -B "$build" -G Ninja "${options[@]}" &&
    cmake --build "$build" --target "${targets[@]}"
}
# Every tenth file is shown, since a GPU's back end takes minutes.
build_all "$2" 2>&1 | tee "$build/log" | { grep --line-buffered '^\[[0-9]*0/' >&2 || true; } ||
  { tail -n 40 "$build/log" >&2 && exit 1; }
