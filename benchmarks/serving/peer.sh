#!/usr/bin/env bash
# Builds the benchmark's peer: llama.cpp's own programs with its own build settings, compiled for this CPU from the
# source that Millrace is built on. They land in PREFIX/bin. An interrupted build resumes.
# Usage: peer.sh PREFIX
set -euo pipefail

prefix=$1
tree=$(dirname "$prefix")/deps/llama.cpp
[[ $prefix/.built -nt $tree ]] && exit 0
mkdir -p "$prefix"

echo "Building llama.cpp's programs; the log is $prefix/build.log" >&2
{
  cmake -S "$tree" -B "$prefix" -G Ninja --fresh -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF \
    -DGGML_NATIVE=ON -DGGML_RPC=ON -DGGML_METAL=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF &&
    cmake --build "$prefix" --target llama-server ggml-rpc-server llama-quantize llama-perplexity llama-tokenize
} >"$prefix/build.log" 2>&1 || { tail -n 40 "$prefix/build.log" >&2 && exit 1; }
touch "$prefix/.built"
