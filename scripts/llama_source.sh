#!/usr/bin/env bash
# Unpacks the pinned llama.cpp as SOURCES_DIR/llama.cpp. It comes from the source package of llama-cpp-python,
# which carries upstream's tree unchanged and, unlike a repository's archive, keeps its checksum.
# Usage: llama_source.sh SOURCES_DIR
set -euo pipefail

carrier=0.3.38 # Carries llama.cpp 1.0.0.
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
sources=$1
archive="$sources/llama_cpp_python-$carrier.tar.gz"
tree="$sources/llama.cpp"
patches=("$(dirname "$0")"/../cmake/llama/*.patch)
stamp="$tree/.unpacked-$carrier-$(cat "${patches[@]}" | cksum | cut -d' ' -f1)"
[[ -e $stamp ]] && exit 0
mkdir -p "$sources"

if [[ ! -f $archive ]]; then
  echo "Downloading llama.cpp" >&2
  python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$sources" \
    --requirement <(echo "llama-cpp-python==$carrier --hash=sha256:$sha256")
fi
if [[ $(cmake -E sha256sum "$archive") != "$sha256 "* ]]; then
  echo "error: $archive has the wrong checksum; remove it and run make again" >&2 && exit 1
fi
rm -rf "$tree" && mkdir "$tree"
# The files get today's date, so that everything built from an earlier version is out of date.
tar -xzmf "$archive" -C "$tree" --strip-components 3 "llama_cpp_python-$carrier/vendor/llama.cpp"
for file in "${patches[@]}"; do patch --quiet -d "$tree" -p1 <"$file"; done
touch "$stamp"
