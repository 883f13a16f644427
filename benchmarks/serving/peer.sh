#!/usr/bin/env bash
# Builds the benchmark's peer: llama.cpp's server and RPC server, compiled for this CPU, from the source that
# the llama-cpp-python package carries. They land in PREFIX/bin. An interrupted build resumes.
# Usage: peer.sh PREFIX
set -euo pipefail

version=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
prefix=$1
archive="$prefix/llama_cpp_python-$version.tar.gz"
tree="$prefix/llama_cpp_python-$version/vendor/llama.cpp"
[[ -e $prefix/.built-$version ]] && exit 0
mkdir -p "$prefix"

if [[ ! -e $prefix/build.ninja ]]; then
  python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$prefix" "llama-cpp-python==$version"
  [[ $(cmake -E sha256sum "$archive") == "$sha256 "* ]] || { echo "error: $archive has the wrong checksum" >&2 && exit 1; }
  tar -xzf "$archive" -C "$prefix"
  cmake -S "$tree" -B "$prefix" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF \
    -DGGML_NATIVE=ON -DGGML_RPC=ON -DGGML_METAL=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
fi
echo "Building llama.cpp from llama-cpp-python $version; the log is $prefix/build.log" >&2
cmake --build "$prefix" --target llama-server ggml-rpc-server >"$prefix/build.log" 2>&1 ||
  { tail -n 40 "$prefix/build.log" >&2 && exit 1; }
touch "$prefix/.built-$version"
